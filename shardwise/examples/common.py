"""Command-line helpers that the examples share."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import NoReturn

from tqdm import tqdm

import shardwise as sw


def say(text: str) -> None:
    """Print once for the whole job, above any progress bar."""
    if sw.rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        tqdm.write(text.encode(encoding, "backslashreplace").decode(encoding))
        sys.stdout.flush()


def fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"expected a whole number above 0, but got {text!r}")
    return int(text)


def add_device_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")


def read_text(path: Path | None) -> str:
    """A UTF-8 file or, without one, the language reference that ships with Python."""
    if path is None:
        from pydoc_data.topics import topics

        return "\n".join(topics.values())
    try:
        text = path.read_text(encoding="utf-8-sig")
    except FileNotFoundError:
        fail(f"{path} does not exist (no such file); check the path")
    except OSError as error:
        fail(f"cannot read {path}: {error.strerror}")
    except UnicodeDecodeError as error:
        fail(f"{path} is not UTF-8 text (at byte {error.start}); save it as UTF-8")
    if "\0" in text:
        fail(f"{path} is not UTF-8 text (it has NUL bytes); save it as UTF-8")
    if not text.strip():
        fail(f"{path} is empty; give a file with some text")
    return text
