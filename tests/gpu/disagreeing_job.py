"""One rank reduces while the other gathers, after a first transfer has started their transport."""

import pytest

import shardwise as sw
from tests import strict_cupy
from tests.gpu.conftest import REAL

if not REAL:
    strict_cupy.install(pytest.MonkeyPatch(), count=2)
x = sw.ones(8, sw.init_mesh(), [sw.Shard(0)], device="cuda")
x.numpy()
(x.sum() if sw.rank() else x).numpy()
