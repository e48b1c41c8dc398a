import numpy as np
import shardwise as sw

mesh = sw.init_mesh()
x = sw.zeros(4, mesh, [sw.Shard(0)])
x[1:3] += 100
part = x[:2]
part += 1  # In NumPy this would change x too.
assert x.tolist() == [0, 100, 100, 0]


import warnings
from shardwise.errors import FallbackWarning

with warnings.catch_warnings():
    warnings.simplefilter("error", FallbackWarning)  # Find every fallback in a program.
    try:
        np.percentile(x, 90)
    except FallbackWarning as warning:
        assert "percentile" in str(warning)


grid = sw.linspace(0, 1, 101, mesh, [sw.Shard(0)])

rng = sw.random.default_rng(0)
saved = rng.state  # {"seed": 0, "draws": 0}
weights = rng.normal((6, 10), mesh, [sw.Shard(1)], scale=0.02, dtype=np.float32)
labels = rng.integers(0, 10, (6,), mesh)

rng.state = saved
again = rng.normal((6, 10), mesh, [sw.Shard(0)], scale=0.02, dtype=np.float32)
assert np.array_equal(weights, again)
