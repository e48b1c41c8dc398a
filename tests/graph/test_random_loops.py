"""Random programs of the ops that loops take, against NumPy. Shards are uneven, thin and empty."""

import random

import numpy as np
import pytest

import shardwise as sw
from shardwise.graph.passes import fusion
from tests.support import all_layouts, sample, slow, world_meshes

pytestmark = pytest.mark.ranks(1, 3, 4)

SHAPES = [(41,), (9, 37), (37, 2), (2, 70), (70, 11), (5, 6, 19), (3, 3, 3), (66, 3, 9)]
DTYPES = [np.float64, np.float64, np.float32, np.int64, np.int32, np.uint8]
MOST_ELEMENTS = 20_000


def window(rng, length, count):
    """A slice of `count` elements, perhaps with a step."""
    step = rng.choice([s for s in (1, 1, 1, 2, 3, -1) if abs(s) * (count - 1) < length])
    first = rng.randrange(length - abs(step) * (count - 1))
    last = first + abs(step) * (count - 1)
    return slice(first, last + 1, step) if step > 0 else slice(last, first - 1 if first else None, step)


def two_windows(rng, shape):
    counts = [rng.choice([n, max(n - 1, 1), max(n - 2, 1), (n + 1) // 2]) for n in shape]
    return [tuple(window(rng, *pair) for pair in zip(shape, counts, strict=True)) for _ in range(2)]


def assigned(x, to, take):
    y = x + 1
    y[to] = y[take] * 2
    y[take] += x[to]
    return y


def exact_step(rng, shape):
    """Its source, and the names that the source needs. `x` and `y` have this shape."""
    axis = rng.randrange(len(shape))
    a, b = two_windows(rng, shape)
    names = {
        "a": a,
        "b": b,
        "axis": axis,
        "axes": tuple(range(len(shape))),
        "some": tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape)))),
        "order": rng.sample(range(len(shape)), len(shape)),
        "shifts": [rng.choice([1, -1, 2, 0, 7]) for _ in shape],
        "widths": [(rng.randrange(3), rng.randrange(3)) for _ in shape],
        "mode": rng.choice(["constant", "edge", "wrap", "reflect"]),
        "dtype": rng.choice(DTYPES[:-1]),
    }
    sources = [
        "x * y + 3",
        "x - y / 7",
        "np.round(x * 1.5) + y // 3",
        "np.stack([x, y + 1], axis) * 2",
        "np.where(x > y, x, 2 * y)",
        "np.maximum(x, y) - abs(x)",
        "np.clip(x, 1, 5).astype(dtype) + y",
        "x[a] + y[b]",
        "x[a] * x[b] - x[a]",
        "np.roll(x, shifts, axes) + y",
        "np.roll(x, 1, axis) + np.roll(x, -1, axis) - 2 * x",
        "np.pad(x + y, widths, mode) * 2",
        "np.diff(x * y, axis=axis, prepend=0)",
        "np.concatenate([x + 1, y], axis) * 2",
        "np.transpose(x, order) + np.transpose(y, order)",
        "assigned(x, a, b)",
        "x - y.max(some, keepdims=True)",
        "(x + y).min(axis, keepdims=True) * 2",
        "np.argmax(x * y, axis, keepdims=True) + 1",
        "x - (x > y).sum() * y",
        "(x > y).sum(some, keepdims=True) + x",
        "(x[:, None] - y[None]).max(1)",
    ]
    return rng.choice(sources), names


def rounding_step(rng, shape):
    names = {"some": tuple(rng.sample(range(len(shape)), rng.randint(1, len(shape))))}
    sources = [
        "(abs(x) + abs(y)).sum(some)",
        "(x * x + 1).mean(some, keepdims=True) * y",
        "(abs(x) + 1.0) @ abs(y[(0,) * (y.ndim - 1)])",
        "np.einsum('...i,...ij->...j', abs(x * 1.0), abs(y[..., None]) + np.ones(3))",
        "np.exp(np.sin(x * 1.0)) * y",
        "np.sqrt(((x[:, None] * 1.0 - y[None]) ** 2).sum(-1))",
    ]
    return rng.choice(sources), names


def applied(step, values):
    source, names, left, right = step
    return eval(source, {"np": np, "assigned": assigned, "x": values[left], "y": values[right], **names})


def random_program(rng, inputs):
    """Steps, and NumPy's value of each input and step. Only the last step rounds in its own way."""
    steps, values = [], list(inputs)
    for make in [exact_step] * rng.randint(3, 7) + [rounding_step]:
        left = rng.choice([len(values) - 1, rng.randrange(len(values))])
        right = rng.choice([at for at, value in enumerate(values) if value.shape == values[left].shape])
        step = (*make(rng, values[left].shape), left, right)
        if (value := np.asarray(applied(step, values))).size <= MOST_ELEMENTS:
            steps.append(step)
            values.append(value)
    return steps, values


@pytest.mark.parametrize("seeds", [range(8), slow(range(8, 80))], ids=str)
def test_random_loops_equal_numpy(seeds, monkeypatch):
    monkeypatch.setattr(fusion, "FUSED_FROM_ELEMENTS", 1)
    loops = sum(check(seed) for seed in seeds)
    assert loops >= len(seeds)


def check(seed, device="cpu"):
    rng = random.Random(seed)
    meshes = [*world_meshes()[::-1], sw.init_mesh((-1, 1))]
    shape, mesh = rng.choice(SHAPES), meshes[seed % len(meshes)]
    inputs = [sample(shape, rng.choice(DTYPES), seed + at) for at in range(2)]
    steps, expected = random_program(rng, inputs)
    returned = [at for at in range(2, len(expected)) if rng.random() < 0.3 or at >= len(expected) - 2]

    @sw.compile
    def run(*values):
        values = list(values)
        for step in steps:
            values.append(applied(step, values))
        return [values[at] for at in returned]

    layouts = list(all_layouts(mesh, len(shape), partial=None))
    layouts = [rng.choice(layouts)] * 3 + [rng.choice(layouts)]
    given = [sw.shard_tensor(array, mesh, rng.choice(layouts), device=device) for array in inputs]
    results, plain = run(*given), run.__wrapped__(*given)
    story = f"seed {seed}: {steps}\n{run.program}"
    for at, result, eager in zip(returned, results, plain, strict=True):
        assert (result.dtype, result.placements) == (expected[at].dtype, eager.placements), story
        is_double = all(expected[operand].dtype in (np.float64, np.int64) for operand in steps[-1][2:])
        tolerance = (1e-14 if is_double else 4e-6) * (at == len(expected) - 1 and result.dtype.kind == "f")
        np.testing.assert_allclose(result.numpy(), expected[at], rtol=tolerance, atol=0, err_msg=story)
    for tensor, array in zip(given, inputs, strict=True):
        np.testing.assert_array_equal(tensor.numpy(), array, story)
    return str(run.program).count("= loop(")
