"""Opening a published model, from a hub name or a folder."""

from __future__ import annotations

import functools
import json
import math
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

import shardwise as sw
from shardwise import ProcessMesh, Shard, nn
from shardwise.errors import ArgumentError, ShapeError
from shardwise.examples.language.decoder import Decoder, Source
from shardwise.examples.language.layouts import spread
from shardwise.io import FormatError, MissingFileError, list_tensors
from shardwise.layout import Shape

_FILES = ["config.json", "tokenizer*.json", "model*.safetensors", "model.safetensors.index.json"]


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
            loaded: Any = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # Before 1.0, the library raises no narrower class.
            raise FormatError(f"cannot read the tokenizer {path}: {error}") from None
        self._codec = loaded.compile() if hasattr(loaded, "compile") else loaded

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
    try:
        published = json.loads((folder / "config.json").read_bytes())
        require_settings({"model_type": published["model_type"]}, model_type=family.model_type)
        config = family.read_config(published)
    except (OSError, ValueError, KeyError, TypeError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"cannot use {folder / 'config.json'}: {fault}") from None
    ends = published.get("eos_token_id")
    config = replace(
        config, end_tokens=tuple(ends) if isinstance(ends, list) else () if ends is None else (ends,)
    )
    if dropout is not None:
        config = replace(
            config, embedding_dropout=dropout, attention_dropout=dropout, residual_dropout=dropout
        )
    with nn.unfilled():
        model = family(config, mesh, **options)
    spread(model, sequence_parallel=sequence_parallel, fully_sharded=fully_sharded)
    _fill(model, folder)
    return model


def require_settings(published: Mapping[str, Any], **supported: Any) -> None:
    """A setting that the model code would ignore must not pass. One that is absent has its default."""
    for key, value in supported.items():
        if published.get(key, value) != value:
            raise ArgumentError(f"its {key} is {published[key]!r}, but this example supports only {value!r}")


def _sources(model: Decoder, folder: Path) -> Iterator[tuple[Source, Shape]]:
    """Under the names that the files use, with the shape that each has after any transposing."""
    stored, params = list_tensors(folder), dict(model.named_parameters())
    for source in model.sources():
        name = model.prefix + source.name if model.prefix + source.name in stored else source.name
        if name not in stored:
            raise FormatError(f"{folder} has no tensor {name}, which its config.json calls for")
        shape = stored[name].shape
        if math.prod(shape) != sum(params[param].size for param in source.params):
            raise ShapeError(f"{name} has shape {shape}, which does not fit config.json")
        yield source._replace(name=name), shape[::-1] if source.transposed else shape


def _fill(model: Decoder, folder: Path) -> None:
    params = dict(model.named_parameters())
    for (name, targets, transposed), _ in _sources(model, folder):
        first = params[targets[0]]
        # The ranks read a tensor in slabs of rows, and the reshard brings each its own part.
        slabs = dict.fromkeys(first.dist_attr.sharded_dims, Shard(0))
        value = sw.load(folder, first.mesh, {name: slabs}, only=[name])[name]
        pieces = np.split(value.T if transposed else value, len(targets), axis=-1)
        state = {target: piece.reshape(first.shape) for target, piece in zip(targets, pieces, strict=True)}
        model.load_state_dict(state, strict=False)
    sw.release_memory()


def export(model: Decoder, name: str | Path, destination: Path) -> None:
    """Write the model, which was loaded from `name`, as a Hugging Face folder. All ranks call it."""
    folder, state, tensors = model_folder(name), model.state_dict(), {}
    for source, shape in _sources(model, folder):
        pieces = [state[param].reshape(*shape[:-1], -1) for param in source.params]
        value = np.concatenate(pieces, axis=-1) if pieces[1:] else pieces[0]
        tensors[source.name] = value.T if source.transposed else value
    sw.save(destination / "model.safetensors", tensors)
    if sw.rank() == 0:
        published = json.loads((folder / "config.json").read_bytes())
        published["dtype"] = published["torch_dtype"] = model.tokens.weight.dtype.name
        (destination / "config.json").write_text(json.dumps(published, indent=2))
        for path in folder.glob("tokenizer*.json"):
            shutil.copyfile(path, destination / path.name)
