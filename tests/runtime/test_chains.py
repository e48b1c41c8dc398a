"""Random programs of ops, writes and reshards, run on tensors and on plain arrays side by side."""

import operator
import random

import numpy as np
import pytest

import shardwise as sw
from tests.support import all_layouts, distribute, sample, world_meshes

STEPS = 25


def some_index(shape, pick):
    def entry(n):
        bounds = [None, *range(-n, n + 1)]
        cut = slice(pick.choice(bounds), pick.choice(bounds), pick.choice([1, 1, 2, -1]))
        return pick.choice([cut, slice(None), slice(1, None), *range(n)[-1:]])

    return tuple(map(entry, shape))


def some_step(a, b, pick):
    """A function of x and y that suits the arrays a and b, and whether it writes to x."""
    index, shift = some_index(a.shape, pick), pick.randint(-3, 3)
    fresh = [
        np.tanh,
        np.transpose,
        np.ravel,
        operator.neg,
        lambda x: x * 2 - 1,
        lambda x: x.astype(np.int64 if a.dtype.kind == "i" else np.float64),
        lambda x: x[index],
        lambda x: x.sum(),
        lambda x: np.stack([x, -x], shift % (a.ndim + 1)) if a.ndim < 3 else x,
    ]
    writes = [lambda x, y: operator.iadd(x, shift), lambda x, y: operator.setitem(x, index, shift)]
    writes.append(lambda x, y: operator.setitem(x, index, operator.isub(x[index], 2)))
    if a.size and a.ndim:
        axis, keep = pick.randrange(a.ndim), pick.random() < 0.5
        fresh += [
            lambda x, name=name: getattr(x, name)(axis, keepdims=keep)
            for name in ("sum", "mean", "max", "var")
        ]
        fresh += [
            lambda x: x.cumsum(axis),
            lambda x: np.roll(x, shift, axis),
            lambda x: np.flip(x, axis),
            lambda x: x.reshape(a.shape[::-1]),
            lambda x: np.concatenate([x, x], axis) if a.size < 40 else x,
            lambda x: x @ x.T if a.ndim < 3 else x,
        ]
    pairs = []
    if a.ndim >= b.ndim and all(n in (1, m) for n, m in zip(b.shape[::-1], a.shape[::-1], strict=False)):
        pairs = [
            operator.add,
            operator.sub,
            operator.mul,
            np.maximum,
            lambda x, y: np.where(x > 0.1234, x, y),
        ]
        if np.can_cast(b.dtype, a.dtype):
            writes += [operator.iadd, operator.isub, operator.imul, lambda x, y: np.add(y, 1, out=x)]
            writes.append(lambda x, y: operator.setitem(x, ..., y))
    if pick.random() < 0.3:
        return pick.choice(writes), True
    if pairs and pick.random() < 0.4:
        return pick.choice(pairs), False
    function = pick.choice(fresh)
    return lambda x, y: function(x), False


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("seed", range(20))
def test_a_random_chain(seed):
    pick, mesh = random.Random(f"{seed} {sw.world_size()}"), world_meshes()[-1]

    def some_layout(ndim):
        return pick.choice(list(all_layouts(mesh, ndim)))

    shape = (pick.randint(1, 7), pick.randint(1, 5))
    arrays = [sample(shape, seed=seed), sample(shape, np.int64, seed), sample(shape[1], seed=seed + 1)]
    tensors = [distribute(array, some_layout(array.ndim)) for array in arrays]
    for _ in range(STEPS):
        i, j = pick.randrange(len(arrays)), pick.randrange(len(arrays))
        if pick.random() < 0.2:
            arrays.append(arrays[i].copy())
            tensors.append(tensors[i].reshard(some_layout(arrays[i].ndim)))
            continue
        step, writes = some_step(arrays[i], arrays[j], pick)
        layout, trial = tensors[i].dist_attr, arrays[i].copy()
        result = step(trial, arrays[j].copy())
        # Large values would turn rounding errors into real ones.
        if np.abs(trial if writes else result).max(initial=0) > 1e3:
            continue
        tensor = step(tensors[i], tensors[j])
        if writes:
            arrays[i] = trial
            assert tensors[i].dist_attr.dims_mapping == layout.dims_mapping or layout.partial
        else:
            arrays.append(np.array(result))
            tensors.append(tensor.copy())
    # Only now, since reading a tensor could hide what a partial or a shared block would have done.
    for tensor, array in zip(tensors, arrays, strict=True):
        sw.testing.assert_close(tensor, array, rtol=1e-8, atol=1e-8)
