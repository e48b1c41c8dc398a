"""A model folder's settings. Each is obeyed, known to change nothing, refused by name, or warned of."""

from __future__ import annotations

import json
import warnings
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args, get_type_hints

from shardwise.errors import ArgumentError
from shardwise.examples.language.decoder import Config, Decoder
from shardwise.io import FormatError

_INERT = {
    *("architectures", "transformers_version", "transformers.js_config", "name_or_path"),
    *("dtype", "torch_dtype", "attn_implementation", "use_cache", "gradient_checkpointing"),
    *("initializer_range", "chunk_size_feed_forward", "task_specific_params"),
    *("id2label", "label2id", "num_labels", "problem_type", "bos_token_id", "pad_token_id"),
    *("return_dict", "output_attentions", "output_hidden_states"),
}
"""In any config.json: notes, and choices of how to compute or what to return."""

_LEFT_TO_THE_CALLER = {
    *("max_length", "max_new_tokens", "do_sample", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("length_penalty", "early_stopping", "num_return_sequences", "cache_implementation"),
    *("output_scores", "return_dict_in_generate"),
}
"""Suggestions for generation that do not change which token is likeliest."""

_PLAIN_GENERATION = {"num_beams": 1, "repetition_penalty": 1, "no_repeat_ngram_size": 0, "min_length": 0}


class Settings(Mapping[str, Any]):
    """Remembers what was looked up, so that nothing in a file is passed over unseen."""

    def __init__(self, values: Any) -> None:
        if not isinstance(values, dict):
            raise TypeError("it is not a JSON object")
        self._values, self._seen = values, set[str]()

    def __getitem__(self, key: str) -> Any:
        self._seen.add(key)
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def unread(self) -> dict[str, Any]:
        return {key: value for key, value in self._values.items() if key not in self._seen}


def require_settings(published: Mapping[str, Any], **supported: Any) -> None:
    """A setting that the model code would ignore must not pass. One that is absent has its default."""
    for key, value in supported.items():
        if published.get(key, value) != value:
            raise ArgumentError(f"its {key} is {published[key]!r}, but this example supports only {value!r}")


def warn_ignored(place: Path | str, kind: str, names: Collection[str]) -> None:
    if names:
        listed = ", ".join(sorted(names)[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        warnings.warn(
            f"{place} has {kind} that this example ignores, so its results may differ from those that the "
            f"model's authors meant: {listed}",
            stacklevel=2,
        )


def read_settings(family: type[Decoder], folder: Path) -> Config:
    with _reading(folder / "config.json", family.inert_settings) as published:
        require_settings({"model_type": published["model_type"]}, model_type=family.model_type)
        require_settings(
            published,
            quantization_config=None,
            is_causal=True,
            is_encoder_decoder=False,
            per_layer_config=None,
            transformers_weights=None,
        )
        config = replace(
            family.read_config(published),
            end_tokens=_end_tokens(published),
            window=published.get("sliding_window") or published.get("attention_chunk_size"),
        )
        _require_types(config)
    if (path := folder / "generation_config.json").exists():
        with _reading(path) as generation:
            config = replace(config, end_tokens=_end_tokens(generation))
    warn_ignored(folder, "an adapter", [path.name for path in folder.glob("adapter_config.json")])
    return config


@contextmanager
def _reading(path: Path, inert: Collection[str] = ()) -> Iterator[Settings]:
    try:
        settings = Settings(json.loads(path.read_bytes()))
        yield settings
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        fault = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise FormatError(f"cannot use {path}: {fault}") from None
    known = {*_INERT, *_LEFT_TO_THE_CALLER, *inert}
    unknown = [
        key
        for key, value in settings.unread().items()
        if key not in known and not key.startswith("_") and value not in (None, _PLAIN_GENERATION.get(key))
    ]
    warn_ignored(path, "settings", unknown)


def _end_tokens(settings: Settings) -> tuple[int, ...]:
    found = settings.get("eos_token_id")
    ends = tuple(found) if isinstance(found, list) else () if found is None else (found,)
    if not all(type(end) is int for end in ends):
        raise ArgumentError(
            f"its eos_token_id is {found!r}, which is neither a token's id nor a list of them"
        )
    return ends


def _require_types(config: Config) -> None:
    """Say which value is wrong before it fails somewhere else; a quoted "false" would even count as true."""
    for name, kind in get_type_hints(Config).items():
        value, takes_floats = getattr(config, name), float in (kind, *get_args(kind))
        kinds = kind | int if takes_floats else int | None if kind is bool else kind
        if name != "end_tokens" and not isinstance(value, kinds):
            raise ArgumentError(
                f"it gives {value!r} for {name}, which takes {getattr(kind, '__name__', kind)}"
            )
