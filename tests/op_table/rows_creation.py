"""Tensors made in place. The argument only lends its layout."""

import numpy as np

import shardwise as sw
from shardwise.ops.random import bernoulli_like
from tests.op_table.harness import Row, integers, real


def made(name, *arguments, like, **options):
    def function(x):
        return getattr(sw, name)(*arguments, x.mesh, x.dist_attr, device=x.device, **options)

    def reference(_):
        return getattr(np, name)(*arguments, **options)

    return Row(f"{name}{arguments} {options}", function, like, reference=reference, gradient=False, layouts=6)


def drawn(name, draw):
    """Against the same draw on this rank alone."""

    def reference(x):
        return draw(sw.random.default_rng(7), sw.shard_tensor(x, sw.ProcessMesh([sw.rank()]))).numpy()

    return Row(
        name,
        lambda x: draw(sw.random.default_rng(7), x),
        real(5, 3),
        reference=reference,
        gradient=False,
        layouts=6,
    )


def beside(x):
    return {"shape": x.shape, "mesh": x.mesh, "placements": x.dist_attr, "device": x.device}


ROWS = [
    made("zeros", (5, 3), like=real(1, 1)),
    made("ones", (5, 3), dtype=np.int8, like=real(1, 1)),
    made("full", (5, 3), 2.5, like=real(1, 1)),
    made("full", (5, 3), [1, 2, 3], like=real(1, 1)),
    made("arange", 7, like=real(1)),
    made("arange", 1.0, -0.4, -0.3, like=real(1)),
    made("linspace", -1, 2, 7, like=real(1)),
    made("eye", 5, 3, -1, like=real(1, 1)),
    Row(
        "the like forms",
        lambda x: (np.zeros_like(x), np.ones_like(x, bool), np.full_like(x, 2.7)),
        integers(5, 3),
        layouts=6,
    ),
    Row("full_like of a tensor", np.full_like, real(5, 3), real(5, 1), layouts=6),
    drawn("normal", lambda rng, x: rng.normal(**beside(x))),
    drawn("uniform", lambda rng, x: rng.uniform(-1, 3, dtype=np.float32, **beside(x))),
    drawn("integers", lambda rng, x: rng.integers(-5, 90, **beside(x))),
    drawn("bernoulli", lambda rng, x: bernoulli_like(rng, x, 0.4)),
]
