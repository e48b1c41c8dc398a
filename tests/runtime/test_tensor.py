"""Tensors are values: nothing that is done to one shows in another, or in the user's arrays."""

import copy
import itertools
import pickle

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

WHOLE = np.arange(15.0).reshape(5, 3)


def edit(x):
    with x.edit_local() as block:
        block[...] = 0


WRITES = {
    "assign": lambda x: x.__setitem__(..., 0),
    "operator": lambda x: x.__imul__(0),
    "out": lambda x: np.subtract(x, x, out=x),
    "edit_local": edit,
}
TWINS = {
    "copy": lambda x: x.copy(),
    "copy.copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "detach": lambda x: x.detach(),
    "reshard in place": lambda x: x.reshard(x.placements),
    "reshard": lambda x: x.reshard([Shard(0)]),
    "to": lambda x: x.to("cpu"),
    "astype": lambda x: x.astype(x.dtype),
    "transposes": lambda x: x.T.T,
    "reshape": lambda x: x.reshape(x.shape),
    "slice": lambda x: x[:].copy(),
    "add_n": lambda x: sw.add_n([x]),
    "positive": lambda x: +x,
    "real": lambda x: x.real.copy(),
    "concatenate": lambda x: np.concatenate([x]),
    "broadcast_to": lambda x: np.broadcast_to(x, x.shape),
    "sum of nothing": lambda x: x.sum(axis=()),
    "roll": lambda x: np.roll(x, 0, axis=0),
    "squeeze": lambda x: x.squeeze(),
}


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("twin_of", TWINS.values(), ids=TWINS)
@pytest.mark.filterwarnings("ignore::shardwise.errors.LostWriteWarning")
def test_no_tensor_sees_a_write_to_another(mesh, twin_of):
    for attr, write, written in itertools.product(all_layouts(mesh, 2), WRITES.values(), (0, 1)):
        x = distribute(WHOLE, attr)
        pair = [x, twin_of(x)]
        write(pair[written])
        assert_same(pair[written], np.zeros((5, 3)))
        assert_same(pair[1 - written], WHOLE)


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
@pytest.mark.parametrize("rows", [5, 20_000], ids=["small", "pooled"])
def test_arrays_that_went_in_or_came_out_are_apart_from_the_tensor(mesh, write, rows):
    for placement, src in itertools.product((Shard(0), Replicate()), (None, 0)):
        given = np.ones((rows, 3))
        x = sw.shard_tensor(given, mesh, [placement], src=src)
        given += 1
        x.numpy()[...] = 7
        np.asarray(x)[...] = 7
        assert (x.local == 1).all()
        block, whole = x.local, x.numpy()
        write(x)
        assert (block == 1).all() and (whole == 1).all() and (given == 2).all()


@pytest.mark.ranks(1, 2)
def test_results_do_not_alias_plain_operands(mesh):
    plain, x = np.ones((4, 2)), sw.zeros((4, 2), mesh)
    x[...] = plain
    results = [x, np.concatenate([x[:0], plain]), np.where(x > 5, x, plain), np.broadcast_arrays(x, plain)[1]]
    plain[...] = 9
    for result in results:
        assert_same(result, np.ones((4, 2)))


@pytest.mark.ranks(2)
def test_local_is_read_only_and_edit_local_writes(mesh):
    x = sw.shard_tensor(WHOLE, mesh, [Shard(0)])
    assert x.local_slices == (slice(*[(0, 3), (3, 5)][sw.rank()]), slice(0, 3))
    assert np.array_equal(x.local, WHOLE[x.local_slices])
    with pytest.raises(ValueError, match="read-only"):
        x.local[0] = 1
    with x.edit_local() as block:
        block += 100 * sw.rank()
    with pytest.raises(ValueError, match="read-only"):
        block[0] = 1
    assert_same(x, WHOLE + 100 * (np.arange(5) > 2)[:, None])


@pytest.mark.ranks(2)
def test_from_local_takes_the_array_over_and_sends_nothing(mesh):
    block = WHOLE[[slice(3), slice(3, 5)][sw.rank()]].copy()
    with sw.comm_log() as log:
        x = sw.from_local(block, mesh, [Shard(0)], shape=(5, 3))
    assert not log.events
    assert np.shares_memory(x.local, block)
    assert_same(x, WHOLE)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("ends", [(0, 0, 5), (4, 4, 5), (2, 4, 5)], ids=str)
def test_from_local_joins_and_rebalances_blocks_of_any_lengths(mesh, ends):
    block = WHOLE[(0, *ends)[sw.rank()] : ends[sw.rank()]].copy()
    x = sw.from_local(block, mesh, [Shard(0)])
    block[...] = -1
    assert len(x.local) == (2, 2, 1)[sw.rank()]
    assert_same(x, WHOLE)


@pytest.mark.ranks(2, 4)
def test_in_place_operators_keep_layout_and_dtype():
    mesh = world_meshes()[-1]
    layouts = list(all_layouts(mesh, 2))
    for mine, theirs in zip(layouts * 2, layouts[::-1] + layouts[1:] + layouts[:1], strict=True):
        alias = x = distribute(WHOLE.astype(np.float32), mine)
        x += distribute(WHOLE, theirs)
        x *= 2
        x[1:3] -= 1
        assert x is alias
        assert x.dist_attr is mine
        assert_same(x, (4 * WHOLE - np.isin(np.arange(5), (1, 2))[:, None]).astype(np.float32))


def test_a_write_through_indexing_is_never_lost_silently(mesh):
    x = sw.shard_tensor(WHOLE, mesh, [Shard(0)])
    with pytest.raises(sw.ShardwiseError, match=r"copy\(\)"):
        x[2:4][0] = 0
    rows = x[2:4].copy()
    rows[0] = 0
    assert_same(x, WHOLE)


@pytest.mark.ranks(3)
def test_ranks_outside_the_mesh_know_the_spec_and_hold_nothing():
    mesh = sw.ProcessMesh([2, 0])
    y = np.exp(sw.shard_tensor(WHOLE, mesh, [Shard(1)]) @ sample((3, 2)) / 10)[1:].T
    assert (y.shape, y.dtype, y.mesh, y.device) == ((2, 4), np.float64, mesh, "cpu")
    if sw.rank() == 1:
        assert y.local is None
        for read in (y.numpy, y.sum().item, lambda: np.asarray(y)):
            with pytest.raises(sw.ShardwiseError, match="everywhere=True"):
                read()
    else:
        assert y.numpy().shape == (2, 4)
    assert_same(y, np.exp(WHOLE @ sample((3, 2)) / 10)[1:].T)


@pytest.mark.ranks(2)
def test_python_conversions_see_the_whole_value(mesh):
    x = sw.shard_tensor(np.arange(4), mesh, [Shard(0)])
    total = x.sum()
    assert (total.item(), float(total), int(total), bool(total), f"{total:03d}") == (6, 6.0, 6, True, "006")
    assert (len(x), x.tolist(), [int(v) for v in x], 3 in x, "abcdefg"[total]) == (
        4,
        [0, 1, 2, 3],
        [0, 1, 2, 3],
        True,
        "g",
    )
    assert "shape=(4,), dtype=int64, placements=[Shard(0)]" in repr(x)
    assert total.placements == [Partial()]


@pytest.mark.ranks(2)
def test_errors_name_the_cause_and_are_numpys_kind(mesh):
    x, ids = sw.shard_tensor(WHOLE, mesh, [Shard(0)]), sw.shard_tensor(np.array([0, 5]), mesh)
    for fault, kind, message in [
        (lambda: x @ x, ValueError, r"matmul: shapes \(5, 3\) and \(5, 3\)"),
        (lambda: x + x.T, ValueError, r"add: shapes \(5, 3\) and \(3, 5\)"),
        (lambda: x @ 2, ValueError, "at least one axis"),
        (lambda: sw.add_n([x, x.T]), ValueError, "one shape"),
        (lambda: sw.add_n([]), ValueError, "one or more"),
        (lambda: x.sum(axis=2), np.exceptions.AxisError, "axis 2"),
        (lambda: x.reshard([Shard(2)]), ValueError, r"Shard\(2\)"),
        (lambda: x.reshard([Shard(0), Shard(1)]), ValueError, "2 placements"),
        (lambda: x.reshard({"tp": Shard(0)}), ValueError, "no dim 'tp'"),
        (lambda: x.reshard([Shard(0)], mesh=sw.ProcessMesh([0, 1, 2])), ValueError, "world has only 2"),
        (lambda: sw.ones((3,), sw.ProcessMesh([0, 5])), ValueError, "rank 5"),
        (lambda: sw.init_mesh((2, 2)), ValueError, "needs 4 ranks"),
        (lambda: sw.shard_tensor(WHOLE, [Shard(0)]), ValueError, "expected a ProcessMesh"),
        (lambda: sw.shard_tensor(np.array(["a"]), mesh), TypeError, "numbers or bools"),
        (lambda: sw.shard_tensor(WHOLE, mesh, device="tpu"), ValueError, "tpu"),
        (lambda: sw.from_local(WHOLE, mesh, [Shard(0)], shape=(5, 3)), ValueError, r"passed \(5, 3\)"),
        (lambda: x + sw.ones((5, 3), sw.ProcessMesh([0])), ValueError, "different meshes"),
        (lambda: sw.embedding(ids, x), IndexError, "5"),
        (lambda: sw.embedding(-ids, x), IndexError, "-5"),
        (lambda: sw.embedding(x, x), TypeError, "integers"),
        (lambda: sw.cross_entropy(x.T, np.array([0, 1, 5])), IndexError, "out of range"),
        (lambda: sw.fused_linear_param_grad_add(x, x.T), ValueError, "leading axes"),
        (lambda: sw.fused_linear_param_grad_add(x, x, x), ValueError, r"\(5, 3\)"),
        (lambda: sw.matmul(WHOLE, WHOLE.T), ValueError, "at least one DistTensor"),
        (lambda: bool(x), ValueError, "ambiguous"),
        (lambda: x.item(), ValueError, "one element"),
        (lambda: ids.__iadd__(0.5), TypeError, "float64"),
        (lambda: pickle.dumps(x), TypeError, "sw.save"),
    ]:
        with pytest.raises(kind, match=message) as caught:
            fault()
        assert isinstance(caught.value, sw.ShardwiseError), message
    assert_same(x, WHOLE)
