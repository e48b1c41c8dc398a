"""Cases that other distributed tensor libraries got wrong."""

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from tests.support import assert_same, distribute, sample


def rows(array, mesh):
    return sw.shard_tensor(np.asarray(array), mesh, [Shard(0)])


@pytest.mark.ranks(2)
def test_a_number_is_added_to_a_sum_once(mesh):
    assert (rows(np.arange(6), mesh).sum() + 4).item() == 19


@pytest.mark.ranks(3)
def test_float_of_a_partial_is_the_total(mesh):
    assert float(sw.from_local(np.array(2.0 ** sw.rank()), mesh, [Partial()], shape=())) == 7


@pytest.mark.ranks(2)
def test_integer_partials_stay_exact(mesh):
    large = np.array([2**60 + 1, 3])
    assert_same(distribute(large, sw.DistAttr(mesh, [-1], [0])) + sw.shard_tensor(large, mesh), 2 * large)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("values", "mean"), [([1.0, 2, 9], 4), ([5.0], 5)])
def test_a_mean_over_uneven_shards(mesh, values, mean):
    with sw.comm_log() as log:
        assert float(rows(values, mesh).mean()) == mean
    assert (log.counts, log.bytes_received) == ({"all_reduce": 1}, 8)


@pytest.mark.ranks(4)
def test_cross_entropy_when_one_rank_ignores_all_its_labels(mesh):
    logits, labels = sample((8, 5)), np.array([1, 4, -100, -100, 0, -100, 2, 3])
    kept = labels != -100
    losses = np.log(np.exp(logits).sum(1))[kept] - logits[kept, labels[kept]]
    assert_same(sw.cross_entropy(rows(logits, mesh), rows(labels, mesh)), losses.mean())


@pytest.mark.ranks(4)
def test_an_id_past_a_sharded_table_raises_on_every_rank(mesh):
    with pytest.raises(IndexError, match="11"):
        sw.embedding(sw.shard_tensor(np.array([11]), mesh), rows(sample((11, 8)), mesh))


@pytest.mark.ranks(4)
def test_uneven_reshapes_stay_sharded(mesh):
    flat = rows(sample((5, 3)), mesh).flatten()
    heads = sw.shard_tensor(sample((8, 24)), mesh, [Shard(1)]).reshape(8, 6, 4)
    assert all(isinstance(x.placements[0], Shard) for x in (flat, heads))
    assert_same(flat, sample((5, 3)).flatten())
    assert_same(heads, sample((8, 24)).reshape(8, 6, 4))


@pytest.mark.ranks(2)
def test_writes_to_a_sharded_axis_and_to_a_partial(mesh):
    plain, x = np.ones((6, 2)), sw.ones((6, 2), mesh, [Shard(0)])
    for array in (plain, x):
        array[2:4] = 0
        array[1:3] += 100
    assert_same(x, plain)
    owed = distribute(plain, sw.DistAttr(mesh, [-1, -1], [0]))
    owed[...] = 1
    assert_same(owed, np.ones((6, 2)))


def softmax_of_columns(x):
    return sw.softmax(x, axis=0) if isinstance(x, sw.DistTensor) else np.exp(x) / np.exp(x).sum(0)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "function",
    [lambda x: x[1:13], lambda x: x[3], lambda x: np.roll(x, 1, 0), lambda x: x.var(0), softmax_of_columns],
    ids=["slice", "row", "roll", "var", "softmax"],
)
def test_no_rank_receives_the_whole_input(mesh, function):
    whole = sample((16, 3))
    with sw.comm_log() as log:
        result = function(rows(whole, mesh))
    assert log.bytes_received < whole.nbytes * 3 // 4
    assert_same(result, function(whole))


@pytest.mark.ranks(4)
def test_one_seed_gives_the_same_bits_on_any_mesh():
    drawn = []
    for grid, placements in [([0], None), ([0, 1, 2], [Shard(1)]), ([[0, 1], [2, 3]], [Shard(0), Shard(1)])]:
        rng = sw.random.default_rng(7)
        x = rng.normal((6, 10), sw.ProcessMesh(grid), placements)
        drawn.append([y.numpy(everywhere=True).tobytes() for y in (x, sw.dropout(x, 0.5, rng=rng))])
    assert drawn[0] == drawn[1] == drawn[2]
    assert drawn[0][0] != drawn[0][1]


@pytest.mark.ranks(4)
def test_swapping_two_mesh_dims_swaps_two_blocks():
    x = sw.shard_tensor(sample((8, 8)), sw.init_mesh((2, 2)), [Shard(0), Shard(1)])
    with sw.comm_log() as log:
        y = x.reshard([Shard(1), Shard(0)])
    assert log.bytes_received == (0, 128, 128, 0)[sw.rank()]
    assert_same(y, sample((8, 8)))


@pytest.mark.ranks(4)
def test_changing_the_mesh_gathers_nothing(mesh):
    whole = sample((6, 6))
    tiles = sw.shard_tensor(whole, sw.init_mesh((2, 2)), [Shard(0), Shard(1)])
    for x, target, received in [
        (tiles, mesh, (48, 24, 48, 24)),
        (rows(whole, sw.ProcessMesh([0, 1])), sw.ProcessMesh([2, 3]), (0, 0, 144, 144)),
    ]:
        with sw.comm_log() as log:
            y = x.reshard([Shard(0)], mesh=target)
        assert log.bytes_received == received[sw.rank()]
        assert_same(y, whole)


@pytest.mark.ranks(2)
def test_a_partial_that_three_ops_use_is_reduced_once(mesh):
    x = distribute(sample((4,)), sw.DistAttr(mesh, [-1], [0]))
    with sw.comm_log() as log:
        np.exp(x), np.tanh(x), np.abs(x)
    assert log.counts == {"all_reduce": 1}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("placement", "counts"), [(Replicate(), {}), (Shard(0), {"all_gather": 1})], ids=str)
def test_the_gradient_of_a_resharded_partial(mesh, placement, counts):
    x = distribute(sample((4,)), sw.DistAttr(mesh, [-1], [0]), requires_grad=True)
    total = x.reshard([placement]).sum()
    with sw.comm_log() as log:
        total.backward()
    assert (log.counts, x.grad.placements) == (counts, [Replicate()])
    assert_same(x.grad, np.ones(4))


@pytest.mark.ranks(4)
def test_a_tied_table_and_its_gradient_stay_sharded(mesh):
    whole, ids, labels = sample((50257, 4)), np.array([0, 50256, 12565]), np.array([12564, 7, 50256])
    table = sw.shard_tensor(whole, mesh, [Shard(0)], requires_grad=True)
    with sw.comm_log() as log:
        sw.cross_entropy(sw.embedding(ids, table) @ table.T, labels).backward()
    assert len(table.local) == len(table.grad.local) <= 12565
    assert log.bytes_received < 2000
    d_logits = np.exp(whole[ids] @ whole.T)
    d_logits /= d_logits.sum(1, keepdims=True)
    d_logits[np.arange(3), labels] -= 1
    expected = d_logits.T @ whole[ids]
    expected[ids] += d_logits @ whole
    assert_same(table.grad, expected / 3)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("values", [[np.nan, 5], [5, np.nan]], ids=str)
def test_max_keeps_nan_on_every_rank(mesh, values):
    assert np.isnan(float(rows(values, mesh).max()))


@pytest.mark.ranks(4)
def test_a_fused_weight_loads_on_fewer_ranks(mesh, tmp_path):
    whole = sample((5, 3, 6, 2))
    sw.save(tmp_path / "saved", {"qkv": sw.shard_tensor(whole, mesh, [Shard(2)])})
    for ranks in ([0, 1], [0]):
        loaded = sw.load(tmp_path / "saved", sw.ProcessMesh(ranks), placements={"qkv": [Shard(2)]})
        assert_same(loaded["qkv"], whole)
