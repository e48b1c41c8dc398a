"""Opening a published model, from a hub name or a folder."""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import shardwise as sw
from shardwise import ProcessMesh, Shard, nn
from shardwise.errors import ArgumentError, ShapeError
from shardwise.examples.language.decoder import Decoder
from shardwise.examples.language.layouts import spread
from shardwise.io import FormatError, MissingFileError, list_tensors

_FILES = ["config.json", "tokenizer.json", "model*.safetensors", "model.safetensors.index.json"]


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


def _fill(model: Decoder, folder: Path) -> None:
    stored, params = list_tensors(folder), dict(model.named_parameters())
    for name, source, convert in model.sources():
        source = model.prefix + source if model.prefix + source in stored else source
        param = params[name]
        # The ranks read a tensor in slabs of rows, and the reshard brings each its own part.
        slabs = dict.fromkeys(param.dist_attr.sharded_dims, Shard(0))
        value = convert(sw.load(folder, param.mesh, {source: slabs}, only=[source])[source])
        if value.size != param.size:
            raise ShapeError(f"{source} has shape {stored[source].shape}, which does not fit config.json")
        model.load_state_dict({name: value.reshape(param.shape)}, strict=False)
    sw.release_memory()
