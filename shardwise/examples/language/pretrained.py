"""Opening a published model, from a hub name or a folder."""

from __future__ import annotations

import functools
import json
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import shardwise as sw
from shardwise import ProcessMesh, Shard, nn
from shardwise.backend.dtypes import is_float
from shardwise.errors import ShapeError
from shardwise.examples.language.decoder import Decoder, Source
from shardwise.examples.language.layouts import spread
from shardwise.examples.language.settings import read_settings, warn_ignored
from shardwise.io import FormatError, MissingFileError, TensorInfo, list_tensors
from shardwise.io.agreement import Job
from shardwise.io.stored import replace_file
from shardwise.layout import Shape

_WEIGHTS = ["model.safetensors", "model.safetensors.index.json"]
_COMPANIONS = [
    *("generation_config.json", "chat_template.*", "additional_chat_templates/*.jinja"),
    *("tokenizer*", "special_tokens_map.json", "added_tokens.json", "vocab.json", "merges.txt"),
]
"""Files that fine-tuning does not change."""
_FILES = ["config.json", "model*.safetensors", *_WEIGHTS, *_COMPANIONS]
_HEAD = "lm_head.weight"


@functools.cache
def model_folder(name: str | Path) -> Path:
    if Path(name).is_dir():
        return Path(name)
    from huggingface_hub import snapshot_download, utils

    if sw.rank():
        utils.disable_progress_bars()
    try:
        return Path(snapshot_download(str(name), allow_patterns=_FILES))
    except (OSError, ValueError) as error:
        raise MissingFileError(f"{name} is not a folder, and the hub did not give it: {error}") from None


class Tokenizer:
    """A published model's tokenizer, under either API of the `tokenizers` library: 1.0 changed it."""

    def __init__(self, name: str | Path) -> None:
        import tokenizers

        path = model_folder(name) / "tokenizer.json"
        try:
            # A file keeps the lengths of the last batch that it encoded. transformers drops them too.
            published = json.loads(path.read_bytes()) | {"truncation": None, "padding": None}
            loaded: Any = tokenizers.Tokenizer.from_str(json.dumps(published))
            self._codec = loaded.compile() if hasattr(loaded, "compile") else loaded
        except Exception as error:  # Before 1.0, the library raises no narrower class.
            raise FormatError(f"cannot read the tokenizer {path}: {error}") from None

    def encode(self, text: str) -> list[int]:
        return list(self._codec.encode(text).ids)

    def decode(self, ids: list[int]) -> str:
        return self._codec.decode(ids, skip_special_tokens=True)


def load_pretrained(
    family: type[Decoder],
    name: str | Path,
    mesh: ProcessMesh,
    *,
    dropout: float | None = None,
    sequence_parallel: bool = False,
    fully_sharded: bool = False,
    **options: Any,
) -> Decoder:
    """The model, spread over `mesh` and in training mode. No rank ever holds more than its part.

    `dropout` replaces the published rates; `options` are `dtype`, `device` and `seed`.
    """
    folder = model_folder(name)
    config, weights = read_settings(family, folder), _weights(folder)
    stored = list_tensors(weights)
    if config.tied and _has_own_head(family, weights, stored, mesh):
        warnings.warn(
            f"{folder} sets tie_word_embeddings, but its {_HEAD} differs from the table; as in "
            "transformers, they are not tied",
            stacklevel=2,
        )
        config = replace(config, tied=False)
    if dropout is not None:
        config = replace(
            config, embedding_dropout=dropout, attention_dropout=dropout, residual_dropout=dropout
        )
    with nn.unfilled():
        model = family(config, mesh, **options)
    spread(model, sequence_parallel=sequence_parallel, fully_sharded=fully_sharded)
    sources = _sources(model, folder, stored)
    unused = stored.keys() - {source.name for source, _ in sources} - {_HEAD}
    warn_ignored(folder, "tensors", [name for name in unused if not name.endswith(family.inert_tensors)])
    _fill(model, weights, [source for source, _ in sources])
    return model


def _weights(folder: Path) -> Path:
    """The file that transformers would take, whatever else the folder holds."""
    return next((folder / name for name in _WEIGHTS if (folder / name).exists()), folder)


def _stored_name(family: type[Decoder], name: str, stored: Mapping[str, TensorInfo]) -> str:
    return family.prefix + name if family.prefix + name in stored else name


def _has_own_head(
    family: type[Decoder], weights: Path, stored: Mapping[str, TensorInfo], mesh: ProcessMesh
) -> bool:
    names = [_stored_name(family, family.table, stored), _HEAD]
    if not all(name in stored for name in names):
        return False
    if stored[names[0]].shape != stored[_HEAD].shape:
        return True
    table, head = sw.load(weights, mesh, dict.fromkeys(names, [Shard(0)] * mesh.ndim), only=names).values()
    wide = np.float64 if max(table.itemsize, head.itemsize) > 4 else np.float32
    return bool((table.astype(wide) != head.astype(wide)).any().numpy(everywhere=True))


def _sources(model: Decoder, folder: Path, stored: Mapping[str, TensorInfo]) -> list[tuple[Source, Shape]]:
    """Under the names that the files use, with the shape that each has after any transposing."""
    params, found = dict(model.named_parameters()), []
    for source in model.sources():
        name = _stored_name(type(model), source.name, stored)
        if name not in stored and source.name == model.table and model.config.tied and _HEAD in stored:
            name = _HEAD
        if name not in stored:
            raise FormatError(f"{folder} has no tensor {name}, which its config.json calls for")
        shape, dtype = stored[name]
        if not is_float(dtype):
            raise FormatError(f"{name} has dtype {dtype}; this example takes only unquantized weights")
        turned = shape[::-1] if source.transposed else shape
        if not _fits(turned, params[source.params[0]].shape, len(source.params)):
            raise ShapeError(f"{name} has shape {shape}, which does not fit config.json")
        found.append((source._replace(name=name), turned))
    return found


def _fits(shape: Shape, param: Shape, count: int) -> bool:
    """Whether it is `count` such parameters side by side, each with some neighbouring axes merged."""
    if not shape or math.prod(shape) != count * math.prod(param):
        return False
    return set(np.cumprod(shape[:-1])) <= set(np.cumprod(param[:-1]))


def _fill(model: Decoder, weights: Path, sources: list[Source]) -> None:
    params = dict(model.named_parameters())
    for name, targets, transposed in sources:
        first = params[targets[0]]
        # The ranks read a tensor in slabs of rows, and the reshard brings each its own part.
        slabs = dict.fromkeys(first.dist_attr.sharded_dims, Shard(0))
        value = sw.load(weights, first.mesh, {name: slabs}, only=[name])[name]
        pieces = np.split(value.T if transposed else value, len(targets), axis=-1)
        state = {target: piece.reshape(first.shape) for target, piece in zip(targets, pieces, strict=True)}
        model.load_state_dict(state, strict=False)
    sw.release_memory()


def export(model: Decoder, name: str | Path, destination: Path) -> None:
    """Write the model, which was loaded from `name`, as a Hugging Face folder. All ranks call it."""
    folder, state, tensors = model_folder(name), model.state_dict(), {}
    for source, shape in _sources(model, folder, list_tensors(_weights(folder))):
        pieces = [state[param].reshape(*shape[:-1], -1) for param in source.params]
        value = np.concatenate(pieces, axis=-1) if pieces[1:] else pieces[0]
        tensors[source.name] = value.T if source.transposed else value
    sw.save(destination / "model.safetensors", tensors)
    Job("export", destination).on_first(_describe, model, folder, destination)


def _describe(model: Decoder, folder: Path, destination: Path) -> None:
    """config.json comes last, so that an export that was cut short is no model."""
    for path in (path for pattern in _COMPANIONS for path in folder.glob(pattern) if path.is_file()):
        copy = destination / path.relative_to(folder)
        copy.parent.mkdir(exist_ok=True)
        replace_file(copy, path.read_bytes())
    published = json.loads((folder / "config.json").read_bytes())
    published["dtype"] = published["torch_dtype"] = model.tokens.weight.dtype.name
    published["tie_word_embeddings"] = model.config.tied
    replace_file(destination / "config.json", json.dumps(published, indent=2).encode())
