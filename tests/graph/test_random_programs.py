"""Random programs, compiled, against eager mode and NumPy."""

import numpy as np
import pytest

import shardwise as sw
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes


def moved(x, layout):
    return x.reshard(layout) if isinstance(x, sw.DistTensor) else x.copy()


def assigned(a, b, _):
    a = a.copy()
    a[1:3] = b[2:4]
    return a


STEPS = [
    lambda a, b, _: a + b,
    lambda a, b, _: a * b / 4,
    lambda a, b, _: a.T @ b / 8,
    lambda a, b, _: a + b.T @ a,
    lambda a, b, _: a @ b / 8 + a,
    lambda a, b, _: a * (b[0] + a.sum(0)) / 8,
    lambda a, b, _: np.tanh(a) + np.tanh(b.mean()),
    lambda a, b, _: a.T,
    lambda a, b, _: np.roll(a, 2, 0),
    lambda a, b, layout: moved(a, layout),
    lambda a, b, layout: moved(moved(a, layout), None),
    assigned,
]


def random_program(rng, layouts):
    plan = [
        (STEPS[rng.integers(len(STEPS))], *rng.integers(-4, 0, 2), rng.choice(layouts)) for _ in range(10)
    ]

    def program(state, *inputs):
        values = [*inputs, state * 1]
        for step, first, second, layout in plan:
            values.append(step(values[first], values[second], layout))
        state += np.tanh(values[-2])
        return values[-1], values[-3]

    return program


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("seed", range(12))
def test_values_layouts_and_gradients(seed):
    rng, mesh = np.random.default_rng(seed), world_meshes()[-1]
    layouts = list(all_layouts(mesh, 2))
    program, attrs = random_program(rng, layouts), rng.choice(layouts, 4)
    arrays = [sample((5, 5), seed=index) for index in range(4)]

    def training(state, *weights):
        scratch = state * 1
        results = program(scratch, *weights)
        (results[0] * results[1] + weights[0]).sum().backward()
        state[...] = scratch.detach()
        return results

    eager, traced = (
        [distribute(a, attr, i > 0) for i, (a, attr) in enumerate(zip(arrays, attrs, strict=True))]
        for _ in range(2)
    )
    step = sw.compile(training)
    for _ in range(3):
        for result, twin, value in zip(step(*traced), training(*eager), program(*arrays), strict=True):
            assert result.placements == twin.placements
            assert_same(result, value, 1e-8)
        assert_same(traced[0], arrays[0], 1e-8)
    for weight, twin in zip(traced[1:], eager[1:], strict=True):
        assert (weight.grad is None) == (twin.grad is None)
        if twin.grad is not None:
            assert weight.grad.placements == twin.grad.placements
            assert_same(weight.grad, twin.grad.numpy(), 1e-8)
