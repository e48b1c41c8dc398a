"""Reshards on real ranks."""

import itertools
import random
import tracemalloc

import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.comm.world import world
from tests.simulation import REDUCERS, scatter, slices_of
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

DTYPES = [*map(np.dtype, "?bBhHiIlLefdgFDG"), sw.bfloat16]


def assert_holds(x, whole):
    """Read the block itself, so that a fault in gathering cannot hide one in resharding."""
    if sw.rank() in x.mesh and not x.dist_attr.partial:
        assert np.array_equal(x.local, whole[slices_of(x.dist_attr, whole.shape, sw.rank())])
    assert_same(x, whole)


def from_terms(terms, mesh, op):
    term = np.array(terms[sw.rank()])
    return sw.from_local(term, mesh, [Partial(op)] * mesh.ndim, shape=term.shape)


@pytest.mark.ranks(2, 3, 4, 6)
@pytest.mark.parametrize("shape", [(), (5, 3), (0, 2)], ids=str)
def test_any_layout_to_any_layout(shape):
    whole = sample(shape, np.int64)
    for mesh in world_meshes():
        pairs = list(itertools.product(all_layouts(mesh, len(shape)), repeat=2))
        for source, target in random.Random(sw.world_size()).sample(pairs, min(len(pairs), 40)):
            y = distribute(whole, source).reshard(target)
            assert y.dist_attr is target
            assert_holds(y, whole)


@pytest.mark.ranks(4)
def test_a_rank_receives_exactly_what_it_lacks():
    mesh, whole = sw.init_mesh((2, 2)), np.arange(35.0).reshape(5, 7)
    for source, target in itertools.product(all_layouts(mesh, 2, None), repeat=2):
        x = sw.shard_tensor(whole, mesh, source)
        with sw.comm_log() as log:
            y = x.reshard(target)
        assert log.bytes_received == 8 * len(set(y.local.flat) - set(x.local.flat))
        assert np.array_equal(y.local, whole[y.local_slices])
        assert len(log.events) <= 1


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "key", [np.s_[:, 0], np.s_[:, :1], np.s_[:1, 5], np.s_[::2, 1], np.s_[::-1, 0]], ids=str
)
def test_the_owner_of_a_block_stores_it_as_those_that_receive_it(mesh, key):
    whole = sample((1000, 6), np.float32)
    for x in (sw.shard_tensor(whole, mesh, [Shard(1)]), sw.shard_tensor(whole.T, mesh, [Shard(0)]).T):
        part = x[key].reshard([Replicate()])
        facts = part.local.strides, np.dot(part.local.T, part.local).tobytes()
        assert len(set(world().comm.allgather(facts))) == 1
        assert_same(part, whole[key])


@pytest.mark.ranks(4)
def test_other_meshes_and_other_ranks():
    grids = ([[0, 1], [2, 3]], [3, 2, 1, 0], [0, 1], [2, 3], [[1], [3], [0]], [2], [[[0, 1]], [[2, 3]]])
    rng, whole = random.Random(0), sample((5, 3), np.int32)
    for meshes in itertools.product(map(sw.ProcessMesh, grids), repeat=2):
        source, target = (rng.choice(list(all_layouts(mesh, 2))) for mesh in meshes)
        y = distribute(whole, source).reshard(target.placements, mesh=target.mesh)
        assert y.dist_attr is target
        assert (y.local is None) == (sw.rank() not in y.mesh)
        assert_holds(y, whole)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("op", ["max", "min", "prod"])
def test_partials_of_every_kind(op):
    mesh, whole = sw.init_mesh((2, 2)), np.arange(-2.0, 3.0)
    for source, target in itertools.product(all_layouts(mesh, 1, op), repeat=2):
        if source.partial or target.partial:
            x = sw.from_local(scatter(whole, source)[sw.rank()], mesh, source, shape=whole.shape)
            assert_holds(x.reshard(target), whole)


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_dtype_moves_and_reduces(mesh, dtype):
    terms = np.random.default_rng(0).integers(0, 4, (mesh.size(), 5, 4)).astype(dtype)
    x = sw.shard_tensor(terms[0], mesh, [Shard(0)])
    assert_holds(x.reshard([Shard(1)]), terms[0])
    for op, ufunc in REDUCERS.items():
        for target in (Replicate(), Shard(1)):
            assert_holds(from_terms(terms, mesh, op).reshard([target]), ufunc.reduce(terms, dtype=dtype))
        assert_holds(x.reshard([Partial(op)]), terms[0])


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("op", ["max", "min"])
@pytest.mark.parametrize("size", [1, 30_000])
def test_nan_survives_on_every_rank(mesh, op, size):
    for holder in range(mesh.size()):
        terms = np.full((mesh.size(), size), 5.0)
        terms[holder] = np.nan
        assert np.isnan(from_terms(terms, mesh, op).reshard([Replicate()]).local).all()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint16"])
def test_narrow_integer_sums_wrap_as_in_numpy(mesh, dtype):
    terms = np.full((mesh.size(), 1000), np.iinfo(dtype).max - 3, dtype)
    assert_holds(from_terms(terms, mesh, "sum").reshard([Replicate()]), terms.sum(0, dtype))


@pytest.mark.ranks(3, 6)
@pytest.mark.parametrize("size", [1, 7, 100_000])
def test_replicas_of_a_sum_agree_bit_for_bit(mesh, size):
    terms = sample((mesh.size(), size), np.float32) * 10 ** np.arange(mesh.size(), dtype=np.float32)[:, None]
    total = from_terms(terms, mesh, "sum").reshard([Replicate()]).local
    replicas = sw.from_local(total[None].copy(), mesh, [Shard(0)], shape=terms.shape).numpy()
    assert (replicas == replicas[0]).all()


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize(
    "stored",
    [
        np.asfortranarray,
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype(">f8"),
        lambda a: np.frombuffer(b"\0" + a.tobytes(), offset=1).reshape(a.shape),
    ],
    ids=["fortran", "strided", "reversed", "big-endian", "unaligned and read-only"],
)
def test_memory_order_does_not_matter(mesh, stored):
    whole = np.arange(42.0).reshape(7, 6)
    for source, target in itertools.product(all_layouts(mesh, 2), repeat=2):
        # Half of the ranks hold C order, so that no two mistakes can cancel.
        block = scatter(whole, source)[sw.rank()]
        x = sw.from_local(block if sw.rank() % 2 else stored(block), mesh, source, shape=whole.shape)
        assert_holds(x.reshard(target), whole)
    assert_holds(sw.shard_tensor(stored(whole), mesh, [Shard(1)]), whole)
    assert_holds(sw.shard_tensor(stored(whole) if sw.rank() == 1 else None, mesh, [Shard(1)], src=1), whole)


@pytest.mark.ranks(4)
def test_peak_memory_is_the_target_and_one_packing_buffer_each_way():
    mesh, shape = sw.init_mesh((2, 2)), (512, 512)
    pairs = list(itertools.product(all_layouts(mesh, 2), repeat=2))
    for source, target in random.Random(0).sample(pairs, 60):
        x = sw.from_local(
            np.ones(sw.TensorSpec(shape, source).local_shape(sw.rank())), mesh, source, shape=shape
        )
        sw.release_memory()
        tracemalloc.start()
        try:
            y = x.reshard(target)
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        old, new = x.local.nbytes, y.local.nbytes
        # The terms that a reduction receives add up to one old block at most.
        incoming = max(old, new) if source.partial else new
        assert peak <= new + old + incoming + 64 * 1024, (source, target)
