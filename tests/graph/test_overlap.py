"""Transfers that run beside arithmetic, and those that travel together, change no value and no byte count."""

import threading
from collections import Counter
from functools import partial

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard, nn
from shardwise.comm import background, mpi_transport
from shardwise.comm.bundles import BundleRoute
from shardwise.comm.execute import run_steps
from shardwise.comm.plan import Transfer, bundle_kind, bundled, plan_transfer
from shardwise.comm.settings import settings
from shardwise.comm.world import world
from shardwise.examples.language import Config, spread
from shardwise.examples.llama import Llama
from shardwise.graph.codegen import fused
from shardwise.graph.passes import schedule
from shardwise.optim import gradients
from tests.launch.jobs import eventually
from tests.support import all_layouts, assert_same, distribute, sample, slow, world_meshes


@pytest.fixture
def flights(monkeypatch):
    """Overlap even tiny transfers. For each that starts, the list gets how many were in flight already."""
    counts, start = [], background.Flight.__init__

    def counting(flight, transfer):
        counts.append(len(background.in_flight))
        start(flight, transfer)

    monkeypatch.setattr(background.Flight, "__init__", counting)
    monkeypatch.setattr(settings, "overlap", True)
    monkeypatch.setattr(schedule, "OVERLAPPED_FROM_WORK", 1)
    monkeypatch.setattr(gradients, "SMALL_BYTES", 1024)
    return counts


def mlp_step(mesh, is_sharded, width=67, blocks=3, micro_batches=1, device="cpu"):
    options = {"dtype": float, "device": device, "rng": sw.random.default_rng(0)}
    layers = [
        nn.Linear(*shape, mesh, **options) for shape in [(width, 2 * width), (2 * width, width)] * blocks
    ]
    if is_sharded:
        nn.fully_shard(layers, 0)
    params = [param for layer in layers for param in layer.parameters()]
    optimizer = sw.optim.AdamW(params, lr=0.01)

    def step(batch):
        for _ in range(micro_batches):
            x = batch
            for up, down in zip(layers[::2], layers[1::2], strict=True):
                x = x + down(np.tanh(up(x)))
            (x * x).mean().backward()
        optimizer.step()
        optimizer.zero_grad()

    return step, params


def trained(mesh, wrap, **options):
    step, params = mlp_step(mesh, **options)
    step, batch = wrap(step), sw.shard_tensor(sample((7, 67)), mesh, [Shard(0)]).to(params[0].device)
    step(batch)
    predicted = sw.explain(step, batch, rank=sw.rank())
    with sw.comm_log() as log:
        step(batch)
    return [param.numpy() for param in params], log, predicted


def bytes_by_kind(log):
    totals = Counter()
    for event in log.events:
        totals[event.kind] += event.bytes_received
    return totals


@pytest.mark.ranks(3)
@pytest.mark.parametrize(("is_sharded", "micro_batches"), [(False, 1), slow(True, 1), (True, 2)])
def test_a_step_gives_the_same_bits_and_log_with_and_without_overlap(
    is_sharded, micro_batches, mesh, flights, monkeypatch
):
    train = partial(trained, mesh, is_sharded=is_sharded, micro_batches=micro_batches)
    eager, eager_log, _ = train(partial)
    assert not flights
    overlapped, log, predicted = train(sw.compile)
    assert max(flights) >= 1 and not background.in_flight
    # A peer cannot tell whether a rank overlaps.
    monkeypatch.setattr(settings, "overlap", sw.rank() == 1)
    mixed, mixed_log, _ = train(sw.compile)
    assert log.events == mixed_log.events == predicted.events
    assert bytes_by_kind(log) == bytes_by_kind(eager_log)
    assert not is_sharded or len(log.events) <= 9 * micro_batches + 1 < len(eager_log.events)
    for plain, first, second in zip(eager, overlapped, mixed, strict=True):
        np.testing.assert_allclose(first, plain, atol=1e-9)
        np.testing.assert_array_equal(first, second)


@pytest.mark.ranks(2)
def test_ranks_of_one_host_start_no_transfer_unless_asked_to(mesh, flights, monkeypatch):
    monkeypatch.setattr(settings, "overlap", None)
    trained(mesh, sw.compile, is_sharded=False, blocks=1)
    assert not flights


def planned(is_sharded, blocks, micro_batches=1):
    mesh = sw.ProcessMesh([0, 1, 2, 3], ["dp"])
    with sw.shapes_only():
        step, _ = mlp_step(mesh, is_sharded, 512, blocks, micro_batches)
        batch = sw.zeros((1024, 512), mesh, [Shard(0)])
        step(batch)
    return sw.explain(step, batch)


def products_beside_each_transfer(program):
    nodes, is_product = program.nodes, lambda node: node.name in ("linear", "matmul")
    found = {}
    for at, node in enumerate(nodes):
        if node.call.cost > 2**20:
            kind = plan_transfer(node.call.transfers[0][1], 0)[0].kind
            found.setdefault(kind, []).append(sum(map(is_product, nodes[at + 1 : at + 1 + node.beside])))
    return found


def test_gradients_are_reduced_and_new_parameters_gathered_during_backward():
    beside = products_beside_each_transfer(planned(False, 6).program)
    assert len(beside["reduce_scatter"]) == len(beside["all_gather"]) == 12
    assert all(beside["reduce_scatter"][:-1]) and all(beside["all_gather"][:-3])


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_sharded_parameters_come_a_block_ahead_and_their_gradients_leave_beside_the_next(micro_batches):
    beside = products_beside_each_transfer(planned(True, 6, micro_batches).program)
    assert len(beside["reduce_scatter"]) == 6 * micro_batches
    assert all(beside["all_gather"][1:]) and all(beside["reduce_scatter"][:-1])


def test_the_peak_counts_what_is_in_flight_and_that_does_not_grow_with_the_model(monkeypatch):
    block = 2 * 512 * 1024 * 8
    overlapped = [planned(True, blocks).peak_bytes for blocks in (4, 12)]
    monkeypatch.setattr(schedule, "OVERLAPPED_FROM_WORK", np.inf)
    for peak, blocks in zip(overlapped, (4, 12), strict=True):
        assert block <= peak - planned(True, blocks).peak_bytes <= 3 * block


@pytest.mark.slow
def test_llama_8b_on_64_ranks_takes_at_most_130_transfers():
    mesh = sw.ProcessMesh(np.arange(64), ["dp"])
    sizes = {"width": 4096, "layers": 32, "heads": 32, "kv_heads": 8, "hidden": 14336, "context": 8192}
    with sw.shapes_only():
        config = Config(vocabulary=128256, rotary_base=5e5, tied=False, **sizes)
        model = spread(Llama(config, mesh, dtype=sw.bfloat16), fully_sharded=True)
        optimizer, ids = sw.optim.AdamW(model.parameters()), sw.zeros((64, 2048), mesh, [Shard(0)], dtype=int)

    def step(ids):
        sw.cross_entropy(model(ids), ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    assert len(sw.explain(step, ids).events) <= 130


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("direct_limit", [8, 1], ids=["messages", "collectives"])
def test_every_bundle_gives_what_its_members_would(direct_limit, monkeypatch):
    monkeypatch.setattr(mpi_transport, "DIRECT_GROUP_LIMIT", direct_limit)
    mesh, kinds = world_meshes()[-1], {}
    for shape in [(5, 3), (1,)]:
        for source in all_layouts(mesh, len(shape)):
            x = distribute(sample(shape, int), source)
            for target in all_layouts(mesh, len(shape)):
                transfer = Transfer(sw.TensorSpec(shape, source, int), target)
                kinds.setdefault(bundle_kind(transfer), []).append((transfer, x.local))
    del kinds[None]
    assert {kind.name for kind in kinds} == {"all_gather", "reduce_scatter"}
    for kind, members in kinds.items():
        transfers, blocks = zip(*members, strict=True)
        (step,) = plan_transfer(bundled(transfers), sw.rank())
        assert {member.kind for member in step.members} == {kind.name}
        for transfer, block, found in zip(
            transfers, blocks, BundleRoute(step).run(blocks, None), strict=True
        ):
            expected = run_steps(plan_transfer(transfer, sw.rank()), block, None)
            np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_a_stencil_computes_its_interior_while_the_halos_travel(mesh, flights, monkeypatch):
    monkeypatch.setattr(fused, "HIDES_HALOS_FROM_POINTS", 1)

    def relax(u):
        for _ in range(3):
            u = (np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1)) * np.tanh(u)
        return u

    whole = sample((200, 131))
    with sw.profile() as profile:
        result = sw.compile(relax)(sw.shard_tensor(whole, mesh, [Shard(0)]))
    assert flights and [row.op for row in profile.rows if row.hidden or row.transfer] == ["loop"]
    assert_same(result, relax(whole))


def gather_beside(x, y):
    whole = (x + 1).reshard([Replicate()])
    return np.tanh(y @ y), whole


@pytest.mark.ranks(2)
def test_the_profile_shows_hidden_time_apart(mesh, flights, monkeypatch):
    x, y = sw.shard_tensor(sample((5, 3)), mesh, [Shard(0)]), sw.shard_tensor(sample((4, 4)), mesh)
    finish = background.Flight.finish

    def late(flight):
        eventually(flight._has_run.is_set)
        return finish(flight)

    monkeypatch.setattr(background.Flight, "finish", late)
    with sw.profile() as profile:
        assert_same(sw.compile(gather_beside)(x, y)[1], sample((5, 3)) + 1)
    (row,) = [row for row in profile.rows if row.hidden]
    assert (row.op, row.calls, row.transfer, row.waiting) == ("reshard", 1, 0, 0)
    assert row.source.startswith("test_overlap.py:") and "hidden ms" in str(profile)


@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("where", ["reshard", "log"])
def test_an_error_with_transfers_in_flight_names_its_op_and_leaves_the_ranks_in_step(where, mesh, flights):
    term = sw.from_local(np.full(4, 1e308 if where == "reshard" else 1), mesh, [Partial()], shape=(4,))
    y = sw.shard_tensor(np.full((4, 4), float(where != "log")), mesh)

    @sw.compile
    def step():
        return term.reshard([Replicate()]), np.log(y @ y)

    with pytest.raises(RuntimeWarning) as error:
        step()
    assert [note.split(",")[0] for note in error.value.__notes__] == [f"It arose in {where}"]
    assert flights and not background.in_flight and world().watch.broken is None
    assert_same(y.reshard([Shard(0)]), y.local)


@pytest.mark.ranks(2)
def test_another_thread_makes_its_transfers_itself(mesh, flights, monkeypatch):
    monkeypatch.setattr(world().watch, "usual_thread", world().watch.usual_thread)
    x, y = sw.shard_tensor(sample((5, 3)), mesh, [Shard(0)]), sw.shard_tensor(sample((4, 4)), mesh)
    results = []
    thread = threading.Thread(target=lambda: results.extend(sw.compile(gather_beside)(x, y)))
    thread.start()
    thread.join()
    assert not flights
    assert_same(results[1], sample((5, 3)) + 1)
