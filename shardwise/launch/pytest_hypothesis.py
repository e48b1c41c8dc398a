"""Makes Hypothesis draw the same examples on every rank."""

from __future__ import annotations

import sys
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pytest

# Where `@settings` leaves its argument. Hypothesis's own pytest plugin changes it in the same way.
_SETTINGS = "_hypothesis_internal_use_settings"


@contextmanager
def same_examples(item: pytest.Item, seed_text: str) -> Iterator[None]:
    """One seed for all ranks. Stored examples and time limits are left out, as they differ between ranks."""
    hypothesis: Any = sys.modules.get("hypothesis")
    if hypothesis is None:
        yield
        return
    # Functions that the test defines start from the default settings.
    default = hypothesis._settings.local_settings(_timeless(hypothesis, hypothesis.settings.default))
    with default, pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        test = getattr(item, "function", None)
        if hasattr(test, _SETTINGS):
            patch.setattr(test, _SETTINGS, _timeless(hypothesis, getattr(test, _SETTINGS)))
        # This is what --hypothesis-seed sets. It also reaches state machines and inner functions, which may
        # be random where the test is not. Derandomized ones keep their own seed, and would warn of ours.
        if hypothesis.core.global_force_seed is None:
            patch.setattr(hypothesis.core, "global_force_seed", zlib.crc32(seed_text.encode()))
            warnings.filterwarnings("ignore", "The --hypothesis-seed=.* has no effect")
        yield


def _timeless(hypothesis: Any, settings: Any) -> Any:
    unchecked = {*settings.suppress_health_check, hypothesis.HealthCheck.too_slow}
    return hypothesis.settings(settings, database=None, deadline=None, suppress_health_check=unchecked)
