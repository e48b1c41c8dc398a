"""How long ranks wait for each other, how closely they are checked, and which arrays they split."""

from __future__ import annotations

import os
from dataclasses import dataclass
from numbers import Real
from typing import Any

from shardwise.errors import ArgumentError

_SWITCHES = ("strict", "overlap")
_SWITCH_WORDS = {"1": True, "true": True, "on": True, "0": False, "false": False, "off": False}


@dataclass(slots=True)
class Settings:
    strict: bool = False
    warn_after: float = 60.0
    timeout: float = 1800.0
    distribute_from: float = 1024**2
    overlap: bool | None = None
    """None: between hosts, and on GPUs."""


settings = Settings()
_configured: set[str] = set()


def configure(
    *,
    strict: bool | None = None,
    warn_after: float | None = None,
    timeout: float | None = None,
    distribute_from: float | None = None,
    overlap: bool | None = None,
) -> None:
    """Change the settings that are given, on every rank alike. They override the SHARDWISE_* variables.

    `strict`: also check that data declared replicated is equal, and that ranks are at the same line.
    `warn_after`: the seconds after which a waiting rank says what it waits for.
    `timeout`: the seconds after which it ends the job; `math.inf` waits for ever.
    `distribute_from`: the bytes from which `shardwise.numpy` splits a new array.
    `overlap`: whether transfers run beside arithmetic; unless set, those between hosts or GPUs do.
    """
    given = {
        "strict": strict,
        "warn_after": warn_after,
        "timeout": timeout,
        "distribute_from": distribute_from,
        "overlap": overlap,
    }
    checked = {name: _checked(name, value, name) for name, value in given.items() if value is not None}
    _configured.update(checked)
    for name, value in checked.items():
        setattr(settings, name, value)


def read_environment() -> None:
    for name in {"warn_after", "timeout", "distribute_from", *_SWITCHES} - _configured:
        variable = f"SHARDWISE_{name.upper()}"
        if text := os.environ.get(variable, "").strip():
            value = _SWITCH_WORDS.get(text.lower(), text) if name in _SWITCHES else _number(text)
            setattr(settings, name, _checked(name, value, variable))


def _number(text: str) -> float | str:
    try:
        return float(text)
    except ValueError:
        return text


def _checked(name: str, value: Any, label: str) -> Any:
    if name in _SWITCHES:
        if value not in (True, False):
            raise ArgumentError(f"{label} is true or false (1 or 0), not {value!r}")
        return bool(value)
    if name == "distribute_from":
        if not isinstance(value, Real) or not float(value) >= 0:
            raise ArgumentError(f"{label} is a number of bytes, 0 or more, or inf for never, not {value!r}")
        return float(value)
    if not isinstance(value, Real) or not float(value) > 0:
        raise ArgumentError(f"{label} is a positive number of seconds, or inf for never, not {value!r}")
    return float(value)
