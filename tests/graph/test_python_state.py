"""A compiled function equals the plain one, whatever Python state it reads or changes."""

import dataclasses
import enum
import random
import tracemalloc
import types

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import Config
from shardwise.graph.recording import recorder
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

pytestmark = pytest.mark.ranks(3)
A = sample((5, 4))


def split(array, mesh, **options):
    return sw.shard_tensor(array, mesh, [Shard(0)], **options)


def test_the_first_eval_is_followed(mesh):
    layer, x = sw.nn.Dropout(0.5), split(A, mesh)
    model = GPT2(Config(17, 8, 1, 2, 12, 5, residual_dropout=0.5), mesh, dtype=np.float64)
    ids = sample((2, 5), int)
    drop, forward = sw.compile(layer), sw.compile(model)
    assert (drop(x).numpy() == 0).any()
    forward(ids)
    layer.eval(), model.eval()
    assert_same(drop(x), A)
    assert_same(forward(ids), model(ids).numpy())


class Sign(enum.Enum):
    PLUS, MINUS = 1.0, -1.0


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class World:
    """Every kind of state that a function may read, and ways to read and to change each."""

    def __init__(self, layouts):
        self.settings = type("Settings", (), {"temp": 2.0})
        self.module = types.ModuleType("options")
        self.module.shift, self.slotted, self.sign = 0.5, Slotted(), Sign.PLUS
        self.table, self.factors, self.layers = {"a": 1.0}, [1.0], [np.tanh]
        self.function, self.t, self.mask, self.layout = np.sin, 0, np.ones(4), layouts[0]
        self.layouts, self.rng, self.history = layouts, sw.random.default_rng(0), []
        self.average = distribute(A, layouts[0])

    def through_layers(self, x):
        for layer in self.layers[-3:]:
            x = layer(x)
        return x

    READS = (
        lambda w, x: x / w.settings.temp,
        lambda w, x: x + w.module.shift,
        lambda w, x: x * w.slotted.gain * w.sign.value,
        lambda w, x: x + sum(w.table.values()),
        lambda w, x: sw.add_n([x * factor for factor in w.factors[-3:]]),
        lambda w, x: w.function(x),
        through_layers,
        lambda w, x: x + min(1, w.t / 4) * w.average,
        lambda w, x: x * w.mask,
        lambda w, x: x.reshard(w.layout),
        lambda w, x: x + w.rng.normal(x.shape, x.mesh),
        lambda w, x: x - float(x.mean()) if x.sum() > 0.1234 else x,
        lambda w, x: x + x[x > 0.1234].sum(),
        lambda w, x: x + w.history[-1] if w.history else x,
    )
    CHANGES = (
        lambda w, x: setattr(w.settings, "temp", w.settings.temp * 2),
        lambda w, x: setattr(w.module, "shift", w.module.shift - 1),
        lambda w, x: setattr(w.slotted, "gain", w.slotted.gain / 2),
        lambda w, x: setattr(w, "sign", Sign(-w.sign.value)),
        lambda w, x: w.table.update({len(w.table): 0.25}),
        lambda w, x: w.factors.append(0.5),
        lambda w, x: setattr(w, "function", np.cos if w.function is np.sin else np.sin),
        lambda w, x: w.layers.append(np.arctan),
        lambda w, x: setattr(w, "t", w.t + 1),
        lambda w, x: w.mask.__imul__(np.arange(4) / 3),
        lambda w, x: setattr(w, "layout", w.layouts[(w.t + len(w.factors)) % len(w.layouts)]),
        lambda w, x: setattr(w, "average", 0.9 * w.average + x),
        lambda w, x: w.average.__isub__(x),
        lambda w, x: w.history.append(np.tanh(x)),
    )


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("seed", range(10))
@pytest.mark.filterwarnings("ignore:.*builds a new program")
def test_generated_programs_with_state(seed):
    pick, layouts = random.Random(seed), list(all_layouts(world_meshes()[-1], 2))
    pick.shuffle(layouts)
    steps = [pick.choice(World.READS + World.CHANGES) for _ in range(16)]

    def program(world, x):
        for step in steps:
            result = step(world, x)
            x = result if step in World.READS else x
        return x

    plain, recorded, compiled = World(layouts), World(layouts), sw.compile(program)
    for _ in range(4):
        expected, found = (
            program(plain, distribute(A, layouts[1])),
            compiled(recorded, distribute(A, layouts[1])),
        )
        assert found.placements == expected.placements
        assert_same(found, expected.numpy())
        assert_same(recorded.average, plain.average.numpy())
        change = pick.choice(World.CHANGES)
        change(plain, expected), change(recorded, found)


def halving_step(mesh):
    w = sw.ones((3,), mesh, [Shard(0)], requires_grad=True)
    optimizer, rng = sw.optim.SGD([w], 0.1), sw.random.default_rng(0)

    def step():
        optimizer.zero_grad()
        (w + rng.normal((3,), mesh)).sum().backward()
        optimizer.step()
        optimizer.lr *= 0.5

    return w, optimizer, rng, step


def test_a_rate_that_the_step_halves_makes_no_new_program(mesh):
    w, _, _, step = halving_step(mesh)
    step = sw.compile(step)
    for expected in (0.9, 0.85, 0.825):
        step()
        assert_same(w, np.full(3, expected))
    assert step.traces == 1


@pytest.mark.parametrize("planner", [sw.explain, sw.complete, sw.auto_shard])
def test_planners_leave_tensors_optimizers_and_generators_as_found(mesh, planner):
    w, optimizer, rng, step = halving_step(mesh)
    w.grad = np.full(3, 7.0)
    before = optimizer.state_dict()["steps"]
    planner(step)
    assert (optimizer.lr, optimizer.state_dict()["steps"], rng.state["draws"]) == (0.1, before, 0)
    assert_same(w, np.ones(3))
    assert_same(w.grad, np.full(3, 7.0))


def test_factors_and_arrays_are_inputs_and_are_read_when_the_op_is_called(mesh):
    x, scratch = split(A, mesh), np.zeros(4)

    @sw.compile
    def fn(factor):
        scratch[:] = factor
        first = x * scratch + 2.0
        scratch[:] = -1
        return first * factor + scratch

    for factor in (1.0, 2.0, 0.0, 3.5):
        assert_same(fn(factor), (A * factor + 2) * factor - 1)
    assert fn.traces == 1


def test_a_whole_solver_with_its_test_masks_and_fallbacks(mesh):
    def root(a):
        x = np.ones_like(a)
        while float(abs(x * x - a).max()) > 1e-12:
            x = (x + a / x) / 2
        return x[x > 1], np.polyfit(np.arange(5), x.numpy(), 1), np.poly(x.reshard(None))

    a, solve = np.arange(1.0, 6), sw.compile(root)
    large, fit, product = solve(split(a, mesh))
    assert_same(large, np.sqrt(a[1:]))
    np.testing.assert_allclose(fit, np.polyfit(np.arange(5), np.sqrt(a), 1))
    assert_same(product, np.poly(np.sqrt(a)))
    solve(split(a + 100, mesh))
    assert solve.program.op_counts["divide"] > 10


@pytest.mark.ranks(1)
def test_a_long_loop_takes_bounded_memory_and_few_programs(mesh, monkeypatch):
    monkeypatch.setattr(recorder, "PENDING_VALUES", 100)
    monkeypatch.setattr(recorder, "PENDING_BYTES", 2**16)

    @sw.compile
    def count(x, steps, plain):
        for _ in range(steps):
            x = x * 1.0 + plain
        return x

    for plain in (1.0, np.ones(4000)):
        x = sw.zeros(4000, mesh)
        count(x, 600, plain)
        tracemalloc.start()
        total = count(x, 3000, plain)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert peak < 600_000 and count.program.op_counts["add"] == 3000 and len(count.program.nodes) < 300
        assert_same(total, np.full(4000, 3000.0))


def test_ever_new_programs_warn(mesh):
    fn, x = sw.compile(lambda x, n: x[:n] + 1), sw.arange(9, mesh)
    with pytest.warns(RuntimeWarning, match="new program in every call"):
        for n in range(8):
            assert_same(fn(x, n), np.arange(n) + 1)
