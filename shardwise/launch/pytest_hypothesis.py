"""Makes Hypothesis draw the same examples on every rank."""

from __future__ import annotations

import sys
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
    with pytest.MonkeyPatch.context() as patch:
        if hypothesis is not None:
            test = getattr(item, "function", None)
            settings = getattr(test, _SETTINGS, hypothesis.settings.default)
            if hasattr(test, _SETTINGS):
                unchecked = {*settings.suppress_health_check, hypothesis.HealthCheck.too_slow}
                timeless = hypothesis.settings(
                    settings, database=None, deadline=None, suppress_health_check=unchecked
                )
                patch.setattr(test, _SETTINGS, timeless)
            # This is what --hypothesis-seed sets. It also reaches state machines and inner functions.
            if hypothesis.core.global_force_seed is None and not settings.derandomize:
                patch.setattr(hypothesis.core, "global_force_seed", zlib.crc32(seed_text.encode()))
        yield
