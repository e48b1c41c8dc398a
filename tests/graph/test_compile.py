import dataclasses
import functools

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.errors import IndexingError, UsageError
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import Config, spread, train_step
from tests.support import assert_same, distribute, sample, world_meshes

pytestmark = pytest.mark.ranks(1, 4)


def sharded(mesh, shape, axis=None, seed=0, **options):
    placements = {} if axis is None else {mesh.ndim - 1: Shard(axis)}
    return sw.shard_tensor(sample(shape, seed=seed), mesh, placements, **options)


class Training:
    """A two-layer network with dropout, on a table of embeddings."""

    def __init__(self, mesh, optimizer, sparse=False):
        self.mesh, self.sparse = mesh, sparse
        self.params = [
            sharded(mesh, shape, axis, seed, requires_grad=True)
            for seed, (shape, axis) in enumerate([((11, 6), 0), ((6, 10), 1), ((10,), 0), ((10, 11), 0)])
        ]
        self.optimizer = optimizer(self.params)
        self.rng = sw.random.default_rng(3)

    def batch(self, seed, rows=7):
        ids = np.random.default_rng(seed).integers(0, 11, (2, rows))
        return [sw.shard_tensor(part, self.mesh, {0: Shard(0)}) for part in ids]

    def loss(self, ids, labels):
        table, w1, b1, w2 = self.params
        hidden = sw.gelu(sw.embedding(ids, table, sparse=self.sparse) @ w1 + b1)
        return sw.cross_entropy(sw.dropout(hidden, 0.25, rng=self.rng) @ w2, labels)

    def step(self, ids, labels):
        loss = self.loss(ids, labels)
        loss.backward()
        sw.optim.clip_grad_norm(self.params, 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def assert_like(self, other):
        for mine, theirs in zip(self.params, other.params, strict=True):
            assert mine.placements == theirs.placements
            assert_same(mine, theirs.numpy())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(
    "optimizer",
    [lambda params: sw.optim.AdamW(params, 0.01), lambda params: sw.optim.SGD(params, 0.1, momentum=0.9)],
    ids=["adamw", "sgd"],
)
def test_training_follows_data_random_draws_and_the_learning_rate(optimizer, sparse):
    for mesh in world_meshes():
        eager, compiled = (Training(mesh, optimizer, sparse) for _ in range(2))
        step = sw.compile(compiled.step)
        for seed in range(5):
            eager.optimizer.lr = compiled.optimizer.lr = 0.1 / (seed + 1)
            assert_same(step(*compiled.batch(seed)), eager.step(*eager.batch(seed)).numpy())
        compiled.assert_like(eager)
        assert step.traces <= 2


def test_gradients_accumulate_over_calls_and_an_eager_optimizer_uses_them():
    for mesh in world_meshes():
        eager, compiled = (Training(mesh, lambda params: sw.optim.SGD(params, 0.1)) for _ in range(2))
        accumulate = sw.compile(lambda ids, labels, run=compiled: run.loss(ids, labels).backward())
        for seed in range(9):
            accumulate(*compiled.batch(seed))
            eager.loss(*eager.batch(seed)).backward()
            if seed % 3 == 2:
                for run in (eager, compiled):
                    run.optimizer.step()
                    run.optimizer.zero_grad()
        compiled.assert_like(eager)
        assert accumulate.traces == 2


def test_backward_runs_through_a_compiled_forward_pass():
    for mesh in world_meshes():
        w = sharded(mesh, (4, 5), 1, requires_grad=True)

        def forward(x, w=w):
            return np.tanh(x @ w) ** 2

        found = []
        for fn in (forward, sw.compile(forward)):
            xs = [sharded(mesh, (3, 4), 1, seed, requires_grad=True) for seed in range(3)]
            sw.add_n([fn(x * 2) * weight for weight, x in enumerate(xs, 1)]).sum().backward()
            found.append([leaf.grad.numpy() for leaf in (w, *xs)])
            w.grad = None
        for expected, actual in zip(*found, strict=True):
            np.testing.assert_allclose(actual, expected)
        assert fn.traces == 1


def test_new_shapes_layouts_and_dtypes_build_new_programs(mesh):
    fn = sw.compile(lambda x, scale=1: x.sum(0) * scale)
    calls = [((5, 3), 0, 1), ((6, 3), 0, 1), ((5, 3), 1, 1), ((5, 3), 0, 2.5)]
    for seed in range(2):
        for shape, axis, scale in calls:
            assert_same(
                fn(sharded(mesh, shape, axis, seed), scale=scale), sample(shape, seed=seed).sum(0) * scale
            )
    assert fn.traces == len(calls)
    assert fn(sharded(mesh, (5, 3), 0).astype(np.float32), scale=1).dtype == np.float32


def test_a_second_call_asks_no_rule_and_runs_no_pass(mesh, monkeypatch):
    fn, x = sw.compile(lambda x: np.exp(x) @ x.T), sharded(mesh, (5, 3), 0)
    expected = fn(x).numpy()
    with monkeypatch.context() as patch:
        patch.setattr("shardwise.graph.recording.segment.optimize", None)
        patch.setattr("shardwise.runtime.op.Op.make_call", None)
        result = fn(x)
    assert_same(result, expected)


def test_arguments_earlier_results_and_copies_are_never_overwritten(mesh):
    total = sharded(mesh, (90, 90), 0)
    snapshot, view = total.copy(), total.local

    @sw.compile
    def add(x):
        nonlocal total
        total += np.exp(x) * 2
        return total * 1, x

    x = sharded(mesh, (90, 90), 0, seed=1)
    (first, same), (second, _) = add(x), add(x)
    start, term = sample((90, 90)), np.exp(sample((90, 90), seed=1)) * 2
    assert same is x
    assert_same(x, sample((90, 90), seed=1))
    assert_same(snapshot, start)
    np.testing.assert_array_equal(view, snapshot.local)
    assert_same(first, start + term)
    assert_same(second, start + 2 * term)
    assert add.traces == 1


def test_state_is_updated_in_its_own_memory(mesh):
    w = sharded(mesh, (90, 90), 0)
    decay = sw.compile(lambda: w.__imul__(0.5))
    address = w.local.ctypes.data
    decay(), decay()
    assert w.local.ctypes.data == address
    assert_same(w, sample((90, 90)) / 4)


def test_one_tensor_under_two_names(mesh):
    w, other = sharded(mesh, (5,), 0), sharded(mesh, (5,), 0, seed=1)

    def bump(a, b):
        a += 1
        return b + w

    compiled = sw.compile(bump)
    for names in [("w", "w"), ("other", "w"), ("other", "other"), ("w", "other"), ("w", "w")]:
        tensors = {"w": w, "other": other}
        arrays = {name: tensor.numpy() for name, tensor in tensors.items()}
        arrays[names[0]] += 1
        assert_same(compiled(*map(tensors.get, names)), arrays[names[1]] + arrays["w"])


def test_rebound_variables_flags_and_named_numbers_are_followed(mesh):
    class Layer:
        def __init__(self):
            self.weights, self.training, self.gain = {"w": sharded(mesh, (5,), 0)}, True, 1.0

        def __call__(self, x):
            return x * self.weights["w"] * self.gain * (2 if self.training else 1) + shift

    layer, shift, x = Layer(), 0.0, sharded(mesh, (5,), 0, seed=1)
    fn, old = sw.compile(lambda x: layer(x)), layer.weights["w"]
    assert_same(fn(x), layer(x).numpy())
    layer.weights["w"] = old + 1
    assert_same(fn(x), layer(x).numpy())
    layer.training = False
    assert_same(fn(x), layer(x).numpy())
    layer.gain = 3.0
    assert_same(fn(x), layer(x).numpy())
    shift = 4.0
    assert_same(fn(x), layer(x).numpy())
    assert fn.traces == 1


def test_plain_arrays_are_followed(mesh):
    w, mask = sharded(mesh, (4, 5), 1), np.ones(5)

    @sw.compile
    def fn(x, scale):
        first = np.split(x.T, [3], axis=1)[0].T
        return (x[1:] @ w + sw.shard_tensor(first, mesh, [Shard(0)]) @ w) * (2 * scale / 2) * mask

    for seed in range(3):
        x = sample((4, 4), seed=seed)
        mask[seed] = 0
        assert_same(fn(x, np.array(seed + 1.0)), (x[1:] + x[:-1]) @ sample((4, 5)) * (seed + 1) * mask)
    assert fn.traces == 1


def test_a_generator_made_inside_repeats_its_numbers(mesh):
    def noise():
        return sw.random.default_rng(1).normal((5, 2), mesh, [Shard(0)])

    fn = sw.compile(noise)
    for _ in range(2):
        assert_same(fn(), noise().numpy())


def test_nested_arguments_results_methods_and_compiled_functions(mesh):
    @dataclasses.dataclass
    class Pair:
        left: object
        right: object

    class Model:
        @sw.compile
        def double(self, x):
            return x * 2

    model = Model()
    fn = sw.compile(lambda data: {"pair": Pair(model.double(data["x"][0]), "text"), "none": [None]})
    for seed in range(2):
        result = fn({"x": (sharded(mesh, (5,), 0, seed),)})
        assert (result["pair"].right, result["none"]) == ("text", [None])
        assert_same(result["pair"].left, sample((5,), seed=seed) * 2)
    assert (fn.traces, Model.double.traces) == (1, 0)


def test_a_partial_that_an_op_reduces_is_reduced_once(mesh):
    x = distribute(sample((5,)), sw.DistAttr(mesh, [-1], partial=[0]))
    assert x.placements == (Partial(),)
    assert_same(sw.compile(np.exp)(x), np.exp(sample((5,))))
    assert x.placements == (Replicate(),)


def test_ranks_outside_the_mesh_and_moves_between_meshes():
    first, last = sw.ProcessMesh([0]), sw.ProcessMesh([sw.world_size() - 1])
    w = sw.shard_tensor(sample((90, 90)), last)

    @sw.compile
    def fn(x):
        w[...] = w * 2
        return (x + np.ones(90)).reshard(None, last) + w

    for scale in (2, 4):
        assert_same(fn(sw.zeros((90, 90), first)), 1 + scale * sample((90, 90)))


def test_bad_data_leaves_the_parameters_usable(mesh):
    run = Training(mesh, lambda params: sw.optim.SGD(params, 0.1))
    step, labels = sw.compile(run.step), sw.shard_tensor(np.arange(3), mesh)
    step(labels.copy(), labels)
    before = [param.numpy() for param in run.params]
    with pytest.raises(IndexingError):
        step(labels + 9, labels)
    for param, value in zip(run.params, before, strict=True):
        assert_same(param, value)
    assert step.traces == 1


def test_the_log_names_the_traced_line_and_modes_are_respected(mesh):
    def product(x):
        return np.exp(x.T @ x)

    fn, x = sw.compile(product), sharded(mesh, (6, 3), 0)
    fn(x)
    with sw.comm_log() as eager:
        product(x)
    with sw.comm_log() as replayed:
        fn(x)
    assert replayed.events == eager.events
    if sw.world_size() > 1:
        assert "all_reduce over d0" in str(fn.program)
        with sw.no_implicit_comm(), pytest.raises(sw.ShardwiseError):
            fn(x)
    assert fn.program.op_counts == {"transpose": 1, "matmul": 1, "reshard": 1, "exp": 1}


def test_misuse():
    with pytest.raises(TypeError, match="takes a function"):
        sw.compile(3)
    with pytest.raises(UsageError, match="before the first call"):
        _ = sw.compile(abs).program


def test_a_learning_rate_that_the_step_sets_is_followed(mesh):
    w = sharded(mesh, (5,), 0, requires_grad=True)
    optimizer = sw.optim.SGD([w], 1.0)

    @sw.compile
    def step(lr):
        optimizer.lr = lr
        optimizer.zero_grad()
        w.sum().backward()
        optimizer.step()

    rates = [1.0, 0.5, 1.0, 1.0, 0.5]
    for lr in rates:
        step(lr)
    assert_same(w, sample((5,)) - sum(rates))


def test_a_rebound_array_is_followed_even_through_numpy(mesh):
    w, batch = sharded(mesh, (5,), 0), None
    fn = sw.compile(lambda: w + np.cumsum(batch))
    for seed in range(2):
        batch = sample((5,), seed=seed)
        assert_same(fn(), sample((5,)) + np.cumsum(batch))


def test_a_language_model_with_recomputation_and_micro_batches():
    size = sw.world_size()
    mesh = sw.init_mesh((2, 2) if size == 4 else (1, 1), ("pp", "tp"))
    config = Config(vocabulary=17, width=8, layers=2, heads=2, hidden=12, context=5, residual_dropout=0.1)
    losses = []
    for wrap in (lambda fn: fn, sw.compile):
        model = spread(GPT2(config, mesh, dtype=np.float64))
        model.recomputes = True
        step = wrap(functools.partial(train_step, model, sw.optim.AdamW(model.parameters()), micro_batches=2))
        losses.append([step(sample((4, 6), int, seed)).numpy(everywhere=True) for seed in range(4)])
    np.testing.assert_allclose(*losses, rtol=1e-9)
    assert step.traces <= 2 and step.program.op_counts["fused_linear_param_grad_add"] >= 6 * config.layers
