"""Look-ups and scatters that go to the rows' owners: values, bytes, memory and bad ids."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.ops.indexing import gather
from tests.support import all_layouts, assert_same, distribute, peak_of, sample, slow, world_meshes

pytestmark = pytest.mark.ranks(4)
ROWS, WIDTH = 20_000, 32
ROW_BYTES = 4 * WIDTH
TABLE = sample((ROWS, WIDTH), np.float32)


def ids_of(kind, *shape, high=ROWS):
    rng = np.random.default_rng(1)
    return rng.integers(0, high, shape) if kind == "even" else (rng.zipf(1.2, shape) - 1) % high


def by_rows(array, mesh, **options):
    return sw.shard_tensor(array, mesh, [Shard(0)], **options)


def crossing(ids):
    """How many different rows this rank asks others for, and is asked for."""
    asked = [np.unique(part) * 4 // ROWS for part in np.array_split(ids, 4)]
    mine = asked.pop(sw.rank())
    return (mine != sw.rank()).sum(), sum((owners == sw.rank()).sum() for owners in asked)


@pytest.mark.parametrize("kind", ["even", "zipf"])
@pytest.mark.parametrize("how", ["embedding", "sparse", "index"])
def test_a_look_up_and_its_gradient_move_each_different_row_once(mesh, kind, how):
    ids, table = ids_of(kind, 200, 10), by_rows(TABLE, mesh, requires_grad=True)
    split, g = by_rows(ids, mesh), sample((200, 10, WIDTH), np.float32)
    with sw.comm_log() as forward:
        found = table[split] if how == "index" else sw.embedding(split, table, sparse=how == "sparse")
    with sw.comm_log() as backward:
        found.backward(by_rows(g, mesh))
    fetched, served = crossing(ids)
    assert found.placements == table.grad.placements == (Shard(0),)
    assert (forward.counts, backward.counts) == ({"all_to_all": 2}, {"all_to_all": 1})
    assert forward.bytes_received == fetched * ROW_BYTES + served * 2 + 3 * 8
    assert backward.bytes_received == served * (ROW_BYTES + 2) + 3 * 8
    expected = np.zeros_like(TABLE)
    np.add.at(expected, ids, g)
    assert_same(found, TABLE[ids])
    assert_same(table.grad, expected, 1e-4)


@pytest.mark.parametrize("kind", ["even", "zipf"])
def test_a_sparse_step_on_bags_moves_ids_and_sums(mesh, kind):
    ids, table = ids_of(kind, 512, 100), by_rows(TABLE, mesh, requires_grad=True)
    split, optimizer = by_rows(ids, mesh), sw.optim.SGD([table], 2.0**-10)
    with sw.comm_log() as log:
        sums = sw.embedding_bag(split, table, sparse=True)
        sums.backward(np.ones_like(sums))
        optimizer.step()
    theirs = np.delete(ids.reshape(4, -1), sw.rank(), 0)
    assert log.bytes_received <= 2 * (theirs * 4 // ROWS == sw.rank()).sum() + 2 * 384 * ROW_BYTES + 3 * 8
    assert log.counts == {"all_to_all": 3} and sums.placements == (Shard(0),)
    assert_same(sums, TABLE[ids].sum(axis=1), 1e-4)
    assert_same(table, TABLE - np.bincount(ids.ravel(), minlength=ROWS).astype("f4")[:, None] / 2**10)


def test_short_bags_get_no_sums_from_ranks_that_own_none_of_their_rows(mesh):
    ids = ids_of("even", 400, 1)
    with sw.comm_log() as log:
        sw.embedding_bag(by_rows(ids, mesh), by_rows(TABLE, mesh))
    assert log.bytes_received <= 1.1 * crossing(ids)[0] * ROW_BYTES


@pytest.mark.parametrize("kind", ["even", "zipf"])
def test_no_rank_holds_much_more_than_its_share(mesh, kind):
    table, ids = by_rows(TABLE, mesh), by_rows(ids_of(kind, 400, 100), mesh)
    share = ids.size * ROW_BYTES // 4
    assert peak_of(lambda: table[ids]) < 3.5 * share
    # Bags never hold a row for each id.
    assert peak_of(lambda: sw.embedding_bag(ids, table)) < 2 * share


def test_plain_ids_are_not_sent(mesh):
    a, order = sample((2**17,)), np.random.default_rng(0).permutation(2**17)
    x, y = by_rows(a, mesh), sw.zeros(a.shape, mesh, [Shard(0)])
    with sw.comm_log() as log:
        shuffled = x[order]
        y[order] = shuffled
    arrivals = (order.reshape(4, -1)[sw.rank()] * 4 // 2**17 != sw.rank()).sum()
    assert [event.bytes_received for event in log.events] == [8 * arrivals] * 2
    assert shuffled.placements == (Shard(0),) and x[order[1:]].placements == (Partial(),)
    assert sw.embedding(order[:10_000] % ROWS, by_rows(TABLE, mesh)).placements == (Partial(),)
    assert_same(shuffled, a[order])
    assert_same(y, a)


@pytest.mark.slow
def test_known_ids_in_every_layout(monkeypatch):
    monkeypatch.setattr(gather, "SPLIT_FROM_BYTES", 1)
    a, ids = sample((7, 5)), ids_of("even", 3, 5, high=7)
    for mesh in world_meshes():
        for attr in all_layouts(mesh, 2):
            for other in all_layouts(mesh, 2, None):
                x, index = distribute(a, attr, True), distribute(ids, other)
                for found, expected in [
                    (x[index], a[ids]),
                    (np.take_along_axis(x, index, 0), a[ids, range(5)]),
                ]:
                    assert_same(found, expected)
                    found.sum().backward()
                counts = np.zeros_like(a)
                np.add.at(counts, ids, 1)
                np.add.at(counts, (ids, range(5)), 1)
                assert_same(x.grad, counts)


def test_scatters_combine_before_they_send(mesh):
    ids = ids_of("zipf", 4000)
    values, split = sample((4000, WIDTH), np.float32), by_rows(ids, mesh)
    for change in (np.add.at, np.maximum.at, lambda x, i, v: x.__setitem__(i, v)):
        x, expected = by_rows(TABLE, mesh), TABLE.copy()
        with sw.comm_log() as log:
            change(x, split, by_rows(values, mesh))
        change(expected, ids, values)
        assert log.bytes_received == crossing(ids)[1] * (ROW_BYTES + 2) + 3 * 8
        assert_same(x, expected, 1e-4)
    with sw.comm_log() as log:
        x[split] = 0
    assert log.bytes_received == crossing(ids)[1] * 2 + 3 * 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ufunc", "dtype", "values"),
    [
        (np.add, np.uint8, np.full(6, 200)),
        (np.add, np.int64, np.array([0.5, -0.75, 1.5, 0.5, -1.25, 2.5])),
        (np.add, bool, True),
        (np.subtract, np.uint16, 3),
        (np.maximum, np.int8, np.array([300, 5, 129, 1, 2, 260])),
        (np.maximum, np.float32, np.array([1, np.nan, 2, 3, 4, 5])),
        (np.power, np.float64, np.array([2, 0.5, 1, 3, 2, 1])),
        (np.floor_divide, np.int32, np.array([2, -3, 1, -2, 2, 1])),
        (np.logical_xor, np.int32, np.array([2, 0, 1, 3, 0, 1])),
        (np.bitwise_xor, np.int16, np.arange(6, dtype=np.int16)),
        (np.multiply, np.complex128, np.arange(6) + 1j),
        (np.square, np.int64, None),
    ],
)
def test_ufunc_at_casts_and_orders_as_numpy_does(ufunc, dtype, values):
    ids, start = np.array([[4, 0, 4], [-1, 0, 2]]), np.array([7, 1, 2, 3, 90]).astype(dtype)
    values = [] if values is None else [np.reshape(values, ids.shape) if np.ndim(values) else values]
    expected = start.copy()
    with np.errstate(invalid="ignore"):
        ufunc.at(expected, ids, *values)
        for mesh in world_meshes():
            for placement in (Shard(0), Shard(1), Replicate()):
                x = sw.shard_tensor(start, mesh, {mesh.ndim - 1: Shard(0)})
                ufunc.at(x, sw.shard_tensor(ids, mesh, {0: placement}), *values)
                assert_same(x, expected)


@pytest.mark.parametrize(
    "key", [np.s_[1:3], np.s_[2, 1], np.s_[:, [0, 0]], np.s_[1:, [1, 1]], np.eye(5, 2) > 0]
)
def test_ufunc_at_takes_any_key(mesh, key):
    expected = sample((5, 2))
    x = by_rows(expected, mesh)
    for target in (x, expected):
        np.add.at(target, key, 2)
    assert_same(x, expected)


def test_many_bins_are_split(mesh):
    ids, weights = ids_of("even", 1000, high=2**18), sample((1000,))
    split, w = by_rows(ids, mesh), by_rows(weights, mesh, requires_grad=True)
    with sw.comm_log() as log:
        counts, totals = np.bincount(split), np.bincount(split, w, 2**18)
    assert counts.placements == totals.placements == (Shard(0),) and log.bytes_received < 2 * 250 * 10
    assert_same(counts, np.bincount(ids))
    assert_same(totals, np.bincount(ids, weights, 2**18))
    (totals * np.arange(2**18)).sum().backward()
    assert_same(w.grad, ids.astype(float))


@pytest.mark.parametrize("wrap", [lambda fn: fn, sw.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("attempt", "message"),
    [
        (lambda x, ids: sw.embedding(ids, x), "id 9 is out of range for the 7 rows of the table"),
        (lambda x, ids: sw.embedding_bag(ids[:, None], x), "id 9 is out of range for the 7 rows"),
        (lambda x, ids: x[ids], "index 9 is out of bounds for axis 0 with size 7"),
        (lambda x, ids: x.__setitem__(ids, 0), "index 9 is out of bounds"),
        (lambda x, ids: np.add.at(x, ids, 1), "index 9 is out of bounds"),
        (lambda x, ids: np.negative.at(x, ids), "index 9 is out of bounds"),
        (lambda x, ids: np.put_along_axis(x, ids[:, None], 0, 0), "index 9 is out of bounds"),
    ],
)
def test_a_bad_id_on_one_rank_raises_on_all_and_changes_nothing(mesh, wrap, attempt, message):
    x = by_rows(sample((7, 2)), mesh)
    with pytest.raises(IndexError, match=message) as caught:
        wrap(attempt)(x, by_rows([0, 1, 2, 3, 4, 9, 5, 6], mesh))
    assert isinstance(caught.value, sw.ShardwiseError)
    assert_same(x, sample((7, 2)))


def test_bad_arguments_of_bags(mesh):
    table, ids = sw.ones((5, 2), mesh), np.zeros((3, 2), int)
    for error, message, arguments in [
        (ValueError, "mode", (ids, table, "max")),
        (ValueError, "bags, length", (ids[0], table)),
        (ValueError, "one weight for each id", (ids, table, "sum", np.ones(3))),
        (TypeError, "integers", (ids / 1, table)),
        (TypeError, "real floats", (ids, table.astype(int))),
        (IndexError, "padding_idx", (ids, table, "sum", None, 5)),
    ]:
        with pytest.raises(error, match=message):
            sw.embedding_bag(*arguments)


def test_no_implicit_comm_forbids_routing_but_not_a_partial(mesh):
    table, ids = by_rows(TABLE, mesh), ids_of("even", 10_000)
    with sw.no_implicit_comm():
        assert table[ids].placements == sw.embedding_bag(ids[None], table).placements == (Partial(),)
        with pytest.raises(sw.ShardwiseError, match="no_implicit_comm"):
            sw.embedding(by_rows(ids, mesh), table)


def training_step(table, head):
    optimizer = sw.optim.AdamW([table, head], 0.1)

    def step(ids):
        hidden = sw.embedding_bag(ids, table, "mean", sparse=True) + sw.embedding(
            ids[:, 0], table, sparse=True
        )
        loss = (np.tanh(hidden @ head) ** 2).mean()
        optimizer.zero_grad()
        loss.backward()
        sw.optim.clip_grad_norm([table, head], 0.01)
        optimizer.step()
        return loss

    return step


@pytest.mark.parametrize(
    "layout", [[Shard(0), Shard(0)], slow([Replicate(), Shard(0)]), slow([Shard(0), Shard(1)])]
)
def test_a_compiled_step_trains_as_a_replicated_one(layout):
    mesh, results = sw.init_mesh((2, 2)), []
    for wrap, placements, batch in [(lambda fn: fn, None, None), (sw.compile, layout, [Shard(0), Shard(0)])]:
        table = sw.shard_tensor(sample((30, 4)), mesh, placements, requires_grad=True)
        step = wrap(training_step(table, sw.shard_tensor(sample((4, 2)), mesh, requires_grad=True)))
        for seed in range(3):
            step(sw.shard_tensor(np.random.default_rng(seed).integers(0, 10 * seed + 5, (6, 3)), mesh, batch))
        results.append(table)
    assert_same(results[1], results[0].numpy(), 1e-7)


def test_explain_estimates_the_log_and_the_profile_sees_the_exchanges(mesh):
    table = by_rows(TABLE, mesh, requires_grad=True)
    step = training_step(table, sw.ones((WIDTH, 2), mesh, dtype=np.float32, requires_grad=True))
    ids = by_rows(ids_of("even", 4096, 5), mesh)
    explanation = sw.explain(step, ids)
    with sw.profile() as profile, sw.comm_log() as log:
        step(ids)
    estimates = [event for event in explanation.events if event.is_estimate]
    routed = [event for event in log.events if event.kind == "all_to_all"]
    assert [event.op for event in estimates] == [event.op for event in routed] and len(routed) == 6
    for expected, found in zip(estimates, routed, strict=True):
        assert found.bytes_received == pytest.approx(expected.bytes_received, 0.15)
    assert "~ marks an estimate" in str(explanation) and "~" not in str(log)
    (row,) = (row for row in profile.rows if row.op == "embedding_bag")
    assert row.compute > 0 and row.transfer + row.waiting > 0
    assert sum(row.compute + row.transfer + row.waiting for row in profile.rows) <= profile.seconds
