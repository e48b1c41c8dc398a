import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.errors import ArgumentError, LayoutError, UsageError
from shardwise.examples.gpt2 import GPT2
from shardwise.examples.language import Config, spread
from shardwise.examples.language.layouts import INPUTS
from shardwise.examples.llama import Llama
from tests.support import assert_same, sample, slow

LINE = sw.ProcessMesh(range(4), ["tp"])
GRID = sw.ProcessMesh([[0, 1], [2, 3]], ["dp", "tp"])
R, S0, S1 = Replicate(), Shard(0), Shard(1)


def spec(shape, mapping=None, mesh=LINE, dtype=np.float32):
    return sw.TensorSpec(shape, sw.DistAttr(mesh, mapping or [-1] * len(shape)), dtype)


def mlp(x, w1, w2):
    return sw.gelu(x @ w1) @ w2


def training_step(model, optimizer):
    def step(ids, labels):
        loss = sw.cross_entropy(model(ids), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def language_step(model):
    return training_step(model, sw.optim.AdamW(model.parameters()))


def mlp_training(rows, width, hidden, mesh=LINE, layers=1):
    with sw.shapes_only():
        shapes = [(width, hidden), (hidden, width)] * layers
        weights = [sw.zeros(shape, mesh, dtype=np.float32, requires_grad=True) for shape in shapes]
        optimizer = sw.optim.AdamW(weights)

    def model(x):
        for w1, w2 in zip(weights[::2], weights[1::2], strict=True):
            x = mlp(x, w1, w2)
        return x

    args = spec((rows, width), mesh=mesh), spec((rows,), mesh=mesh, dtype=int)
    return training_step(model, optimizer), args, weights


def test_explain_gives_bytes_flops_memory_and_source_lines():
    def fn(x, w1, w2):
        return np.tanh(mlp(x, w1, w2))

    cost = sw.explain(fn, spec((64, 32)), spec((32, 128), [-1, 0]), spec((128, 32), [0, -1]))
    (event,) = cost.events
    assert (event.kind, event.mesh_dims, event.op) == ("all_reduce", ("tp",), "tanh")
    assert event.source == f"test_planning.py:{fn.__code__.co_firstlineno + 1}"
    block = 64 * 32 * 4
    assert cost.bytes_received == block * 3 // 2
    assert cost.flops == 2 * (2 * 64 * 32 * 32) + 2 * 64 * 32
    assert cost.peak_bytes == pytest.approx(2 * block + 2 * block, rel=0.15)
    assert event.source in str(cost) and "12.0 KiB" in str(cost)


def test_explain_for_another_rank():
    x = spec((5, 8), [0, -1])
    received = [sw.explain(lambda x: x.reshard(None), x, rank=rank).bytes_received for rank in range(4)]
    assert received == [3 * 32, 4 * 32, 4 * 32, 4 * 32]
    with pytest.raises(LayoutError, match="rank 4 is in none"):
        sw.explain(np.exp, x, rank=4)


def test_planning_a_thousand_ranks_never_starts_mpi():
    program = """
import sys, numpy as np, shardwise as sw
from shardwise.examples.language import Config, spread
from shardwise.examples.llama import Llama
mesh = sw.ProcessMesh(np.arange(1024).reshape(128, 8), ("dp", "tp"))
with sw.shapes_only():
    config = Config(128256, 8192, 2, 64, 28672, 4096, kv_heads=8, rotary_base=5e5)
    model = spread(Llama(config, mesh, dtype=sw.bfloat16), fully_sharded=True)
    ids = sw.zeros((128, 4096), mesh, {"dp": sw.Shard(0)}, dtype=int)
cost = sw.explain(lambda: sw.cross_entropy(model(ids), ids).backward())
weights = sum(param.size for param in model.parameters())
assert 1 < cost.flops / (6 * weights * ids.size / 1024) < 1.2, cost
assert "mpi4py.MPI" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_tensors_without_data_say_so():
    with sw.shapes_only():
        x = sw.ones((3,), sw.ProcessMesh([0]))
    for use in (x.numpy, lambda: x + 1, lambda: sw.compile(np.exp)(x)):
        with pytest.raises(UsageError, match="no data"):
            use()
    with pytest.raises(ArgumentError, match="uses no DistTensor"):
        sw.explain(abs, 1)


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    ("family", "options"),
    [(GPT2, {}), (GPT2, {"sequence_parallel": True}), (Llama, {"fully_sharded": True})],
    ids=["tensor parallel", "sequence parallel", "fully sharded"],
)
def test_predictions_match_a_real_run(family, options):
    mesh = sw.init_mesh((2, 2), ("dp", "tp"))
    config = Config(1001, 128, 2, 4, 512, 64, rotary_base=1e4 if family is Llama else None)
    ids = sw.shard_tensor(sample((7, 64), int), mesh, {"dp": S0})

    def build():
        return sw.compile(language_step(spread(family(config, mesh), **options)))

    with sw.shapes_only():
        predicted = sw.explain(build(), ids, ids, rank=sw.rank())
    # Once unmeasured, so that kernels are compiled and plans are made.
    warm = build()
    warm(ids, ids), warm(ids, ids)
    del warm
    sw.release_memory()
    tracemalloc.start()
    step = build()
    step(ids, ids), step(ids, ids)
    sw.release_memory()
    arrays = tracemalloc.take_snapshot().filter_traces(
        [tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)]
    )
    other = tracemalloc.get_traced_memory()[0] - sum(trace.size for trace in arrays.traces)
    del arrays
    tracemalloc.reset_peak()
    with sw.comm_log() as log:
        step(ids, ids)
    measured = tracemalloc.get_traced_memory()[1] - other
    tracemalloc.stop()
    assert predicted.events == log.events
    assert predicted.peak_bytes == pytest.approx(measured, rel=0.2)


@pytest.mark.ranks(2)
def test_explain_changes_nothing(mesh):
    w, state = sw.shard_tensor(sample((5,)), mesh, [S0], requires_grad=True), {}
    optimizer = sw.optim.AdamW([w], 0.5, weight_decay=0)

    def step():
        (w * w).sum().backward()
        optimizer.step()
        if not state:
            state["calls"] = sw.zeros((), mesh)
        state["calls"] += 1

    sw.explain(step)
    assert w.grad is None
    step()
    assert_same(w, sample((5,)) - 0.5 * np.sign(sample((5,))), 1e-6)
    assert state["calls"].item() == 1


def test_a_first_weight_by_columns_puts_the_second_by_rows():
    plan = sw.complete(mlp, spec((8, 16)), spec((16, 32), [-1, 0]), spec((32, 16)))
    assert plan.args == ((R,), (S1,), (S0,))
    assert not plan.explanation.events


def test_an_annotated_output_reaches_the_matmul_and_embedding_inputs():
    def fn(ids, table, w):
        return sw.annotate(np.tanh(sw.embedding(ids, table) @ w), {"dp": S0, "tp": Shard(2)})

    plan = sw.complete(
        fn, spec((8, 3), mesh=GRID, dtype=int), spec((20, 6), mesh=GRID), spec((6, 10), mesh=GRID)
    )
    assert plan.args == ((S0, R), (R, R), (R, S1))
    assert not plan.explanation.events
    by_width = sw.complete(
        lambda *args: sw.annotate(sw.embedding(*args), [S1]), spec((8,), dtype=int), spec((20, 8))
    )
    assert by_width.args == ((R,), (S1,))


def test_an_intermediate_annotation_spreads_both_ways_through_reshapes():
    def fn(x, w1, bias, w2):
        heads = sw.annotate((x @ w1 + bias).reshape(8, 4, 8), [S1])
        return sw.softmax(heads).reshape(8, 32) @ w2

    plan = sw.complete(fn, spec((8, 16)), spec((16, 32)), spec((32,)), spec((32, 16)))
    assert plan.args == ((R,), (S1,), (S0,), (S0,))


def test_completion_never_overrides_an_annotation():
    conflicting = sw.complete(mlp, spec((8, 16)), spec((16, 32), [-1, 0]), spec((32, 16), [-1, 0]))
    assert conflicting.args[1:] == ((S1,), (S1,))
    x, w1, w2 = spec((8, 16)), spec((16, 32), [-1, 0]), spec((32, 16))
    assert sw.complete(lambda x, w1, w2: mlp(x, w1, sw.annotate(w2, None)), x, w1, w2).args[2] == (R,)
    # An explicit reshard is the user's own transfer, so nothing spreads back through it.
    assert sw.complete(lambda x: x.reshard([S0]), x).args == ((R,),)


def test_completion_covers_parameters_and_optimizer_state():
    step, args, (w1, w2) = mlp_training(8, 16, 32, GRID)
    with sw.shapes_only():
        sw.nn.parallelize({"w1": w1}, {"w1": {"tp": S1}})
    plan = sw.complete(step, spec((8, 16), [0, -1], GRID), args[1])
    assert (plan[w1], plan[w2], plan.args[1]) == ((R, S1), (R, S0), (S0, R))
    assert str(plan).count("[32, 16]  [dp: Replicate(), tp: Shard(0)]") == 3
    plan.apply()
    assert w2.placements == (R, S0)
    with pytest.raises(ArgumentError, match="does not use"):
        plan[w1.detach()]


def test_auto_shard_finds_data_parallelism_when_the_batch_dominates():
    step, args, weights = mlp_training(65536, 64, 256)
    plan = sw.auto_shard(step, *args)
    assert plan.args == ((S0,), (S0,))
    assert [plan[w] for w in weights] == [(R,), (R,)]


def test_auto_shard_finds_columns_then_rows_when_the_weights_dominate():
    step, args, weights = mlp_training(64, 1024, 4096, layers=2)
    plan = sw.auto_shard(step, *args)
    assert [plan[w] for w in weights] == [(S1,), (S0,)] * 2


def test_auto_shard_alternates_in_a_stack_of_square_layers():
    step, args, weights = mlp_training(64, 2048, 2048, layers=2)
    plan = sw.auto_shard(step, *args)
    assert [plan[w] for w in weights] in ([(S1,), (S0,)] * 2, [(S0,), (S1,)] * 2)


def test_auto_shard_shards_state_when_memory_is_tight_and_says_what_is_needed():
    step, args, weights = mlp_training(16384, 1024, 1024, layers=8)
    free = sw.auto_shard(step, *args)
    assert free[weights[0]] == (R,)
    with pytest.raises(LayoutError, match="the smallest needs") as error:
        sw.auto_shard(step, *args, memory_limit=1e6)
    needed = int(str(error.value).split("memory_limit=")[1].split(")")[0])
    assert needed < free.explanation.peak_bytes
    assert sw.auto_shard(step, *args, memory_limit=needed).explanation.peak_bytes <= needed
    tight = sw.auto_shard(step, *args, memory_limit=free.explanation.peak_bytes * 0.95)
    assert tight.args[0] == (S0,) and all(tight[w] != (R,) for w in weights) and "yes" in str(tight)


def test_auto_shard_follows_the_rates_and_the_mesh_given():
    step, args, weights = mlp_training(4096, 64, 256, sw.ProcessMesh([0]))
    assert sw.auto_shard(step, *args, mesh=LINE).args[0] == (S0,)
    slow = sw.auto_shard(step, *args, mesh=LINE, latency=1.0)
    assert not slow.explanation.events and weights[0].mesh.size() == 1


@pytest.mark.parametrize(
    "options",
    [
        {"memory_limit": "1GB"},
        {"bandwidth": 0},
        {"latency": -1},
        {"speed": 1},
        {"bandwidth": {"dp": 1e9}},
        {"bandwidth": {"tp": 0}},
        {"latency": [0, 0]},
        {"flop_rate": {"tp": 1}},
        {"overlap": "yes"},
    ],
)
def test_auto_shard_refuses_bad_options(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        sw.auto_shard(np.exp, spec((4,)), **options)


def test_a_transfer_takes_the_rates_of_its_slowest_mesh_dim():
    def seconds(mapping, **rates):
        return sw.explain(lambda x: x.reshard(None), spec((1000,), mapping, GRID)).seconds(**rates)

    rates = {"bandwidth": {"dp": 1e3, "tp": 1e6}, "latency": (0.5, 0)}
    assert seconds([0], **rates) == pytest.approx(0.5 + 2000 / 1e3)
    assert seconds([1], **rates) == pytest.approx(2000 / 1e6)
    assert seconds([(0, 1)], **rates) == pytest.approx(0.5 + 3000 / 1e3)
    assert seconds([1], bandwidth={"dp": 1.0}) == seconds([1]) == pytest.approx(5e-6 + 2000 / 5e9)


def test_overlap_hides_a_transfer_only_behind_work_that_does_not_need_it():
    rates = {"latency": 0, "bandwidth": 3 * 4096, "flop_rate": 2 * 64**3, "memory_bandwidth": 1e30}
    x, w = spec((64, 64), [0, -1]), spec((64, 64))

    def both(fn):
        cost = sw.explain(fn, x, w)
        return cost.seconds(**rates), cost.seconds(**rates, overlap=True)

    # The gather and each product take a second.
    assert both(lambda x, w: x.reshard(None) @ w @ w) == pytest.approx((3, 3))
    assert both(lambda x, w: w @ w @ x.reshard(None)) == pytest.approx((3, 2))
    assert both(lambda x, w: (w @ w, x.reshard(None))) == pytest.approx((2, 1))


GPUS = {"flop_rate": 4e14, "memory_bandwidth": 2e12, "bandwidth": 5e10}
HOSTS = {**GPUS, "bandwidth": {"dp": 1e10, "tp": 2e11}, "latency": {"dp": 2e-5}}


def llama_step(shape, batch, layers=2, **by_hand):
    """With the widths of Llama-8B."""
    names = ("dp", "tp") if len(shape) == 2 else ("dp", "cp", "tp")
    inputs = {dim: shard for dim, shard in INPUTS.items() if by_hand and dim in names}
    mesh = sw.ProcessMesh(np.arange(np.prod(shape)).reshape(shape), names)
    config = Config(128256, 4096, layers, 32, 14336, 8192, kv_heads=8, rotary_base=5e5, tied=False)
    with sw.shapes_only():
        model = Llama(config, mesh, dtype=sw.bfloat16)
        ids = sw.zeros((batch, 2048), mesh, inputs, dtype=int)
        return language_step(spread(model, **by_hand) if by_hand else model), ids, ids


def shipped(*setting):
    return [
        sw.explain(*llama_step(*setting, sequence_parallel=between, fully_sharded=sharded))
        for between in (False, True)
        for sharded in (False, True)
    ]


@pytest.mark.parametrize(
    ("shape", "batch", "rates"),
    [
        slow((8, 8), 64, {}),
        slow((8, 8), 8, GPUS),
        slow((4, 16), 64, {**HOSTS, "overlap": True}),
        slow((32, 2), 256, HOSTS),
        slow((2, 4, 8), 2, HOSTS),
        ((1, 8), 4, GPUS),
    ],
)
def test_auto_shard_is_no_slower_than_any_layout_of_the_examples(shape, batch, rates):
    plan = sw.auto_shard(*llama_step(shape, batch), **rates)
    assert plan.explanation.seconds(**rates) <= min(cost.seconds(**rates) for cost in shipped(shape, batch))


@pytest.mark.slow
def test_auto_shard_fits_wherever_a_layout_of_the_examples_does():
    least = min(shipped((8, 8), 64), key=lambda cost: cost.peak_bytes)
    found = sw.auto_shard(*llama_step((8, 8), 64), memory_limit=least.peak_bytes, **GPUS).explanation
    assert found.peak_bytes <= least.peak_bytes and found.seconds(**GPUS) <= least.seconds(**GPUS)


@pytest.mark.slow
def test_a_deep_model_is_traced_few_times():
    step, ids, _ = llama_step((8, 8), 64, 32)
    calls = []
    plan = sw.auto_shard(lambda ids: calls.append(0) or step(ids, ids), ids, **GPUS)
    assert len(calls) <= 32
    by_hand = sw.explain(*llama_step((8, 8), 64, 32, sequence_parallel=True))
    assert plan.explanation.seconds(**GPUS) <= by_hand.seconds(**GPUS)


@pytest.mark.parametrize(("fast", "by_columns"), [("dp", (S1, R)), ("tp", (R, S1))])
def test_tensor_parallelism_goes_to_the_fast_mesh_dim(fast, by_columns):
    step, args, weights = mlp_training(32768, 1024, 4096, GRID, layers=2)
    plan = sw.auto_shard(step, *args, flop_rate=1e13, bandwidth={"dp": 1e9, "tp": 1e9, fast: 1e12})
    assert plan[weights[0]] == by_columns


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_a_sequence_parallel_plan_runs_as_predicted_and_a_later_plan_undoes_it():
    mesh = sw.init_mesh((2,), ("tp",))
    config = Config(vocabulary=256, width=32, layers=1, heads=2, hidden=256, context=8, rotary_base=1e4)
    reference, step = (language_step(Llama(config, mesh, dtype=np.float64)) for _ in range(2))
    ids, twin = (sw.shard_tensor(sample((1, 7), int), mesh) for _ in range(2))
    plan = sw.auto_shard(step, ids, ids, latency=0, bandwidth=1e9, flop_rate=1e15, memory_bandwidth=1e9)
    assert re.search(r"model.blocks.0.mlp.down:output +\[tp: Shard\(1\)\]", str(plan))
    assert not sw.explain(step, ids, ids).events
    plan.apply()
    with sw.comm_log() as log:
        loss = sw.compile(step)(ids, ids)
    assert sw.rank() or log.events == plan.explanation.events
    assert_same(loss, reference(twin, twin).numpy(), 1e-8)
    assert_same(step(ids, ids), reference(twin, twin).numpy(), 1e-8)
    again = sw.auto_shard(step, ids, ids, latency=1.0)
    assert ":output" not in str(again)
    again.apply()
    step(ids, ids)
    assert not sw.explain(step, ids, ids).events


@pytest.mark.ranks(4)
@pytest.mark.parametrize("is_tight", [False, slow(True)])
def test_an_automatic_plan_runs_and_gives_the_same_losses(is_tight):
    mesh = sw.init_mesh((2, 2), ("dp", "tp"))
    config = Config(vocabulary=53, width=24, layers=1, heads=3, hidden=40, context=8)
    reference, step = (language_step(GPT2(config, mesh, dtype=np.float64)) for _ in range(2))
    batch, twin = ([sw.shard_tensor(sample((5, 8), int, seed), mesh) for seed in (0, 1)] for _ in range(2))
    limit = sw.explain(step, *batch).peak_bytes * 0.4 if is_tight else None
    plan = sw.auto_shard(step, *batch, flop_rate=1e7, memory_limit=limit)
    plan.apply()
    compiled = sw.compile(step)
    for _ in range(3):
        with sw.comm_log() as log:
            loss = compiled(*batch)
        assert_same(loss, reference(*twin).numpy(), 1e-8)
    assert log.events and (sw.rank() or log.events == plan.explanation.events)
