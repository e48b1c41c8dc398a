import itertools

import numpy as np
import pytest

import shardwise as sw
from shardwise.kernels.reference import differences as plain
from shardwise.kernels.reference.differences import Stencil
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("axis", [0, 1, 2])
def test_large_second_differences_equal_numpys_bit_for_bit(mesh, axis):
    array = sample((47, 53, 61))
    for split in range(3):
        x = sw.shard_tensor(array, mesh, [sw.Shard(split)])
        with sw.comm_log() as log:
            result = np.diff(x, 2, axis, prepend=0, append=0)
        assert log.bytes_received <= (2 * array.nbytes // array.shape[axis] if split == axis else 0)
        np.testing.assert_array_equal(result.numpy(), np.diff(array, 2, axis, prepend=0, append=0))
        assert len(log.events) == (split == axis and mesh.size() > 1)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("length", [1, 3, 9])
def test_halos_that_span_several_ranks_or_none(length):
    array = sample((length, 3))
    ends = [{}, {"prepend": 0}, {"append": 0}, {"prepend": 0, "append": 0}]
    for mesh in world_meshes():
        for layout, n, given in itertools.product(all_layouts(mesh, 2), (1, 2, 5), ends):
            assert_same(np.diff(distribute(array, layout), n, 0, **given), np.diff(array, n, 0, **given))


@pytest.mark.ranks(4)
def test_a_fully_sharded_parameter_is_gathered_once():
    mesh, array = sw.init_mesh((2, 2), ("dp", "tp")), sample((8, 6))
    w = sw.shard_tensor(array, mesh, {"tp": sw.Shard(0)}, requires_grad=True)
    sw.nn.fully_shard([w])
    with sw.comm_log() as log:
        result = np.diff(w, 2, 0, prepend=0, append=0)
    assert log.counts == {"all_gather": 1, "all_to_all": 1}
    assert_same(result, np.diff(array, 2, 0, prepend=0, append=0))
    (result * array).sum().backward()
    assert_same(w.grad, np.diff(array, 2, 0, prepend=0, append=0))


@pytest.mark.parametrize("dtype", [bool, np.int8, np.float32, np.float64])
def test_ends_that_are_equal_numbers_keep_their_own_dtypes(mesh, dtype):
    array = np.array([1, 0, 0, 1, 1], dtype)
    x = sw.shard_tensor(array, mesh, [sw.Shard(0)])
    for end in (False, 0, 0.0, np.float32(0), np.int8(0), 0j, 1, np.nan, [0], np.zeros(())):
        assert_same(np.diff(x, prepend=end), np.diff(array, prepend=end))


@pytest.mark.ranks(1, 3)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("shape", [(47, 53, 61), (1, 2, 70001), (70001, 1, 2)])
def test_sums_of_differences_equal_numpys_bit_for_bit(mesh, shape, dtype):
    def sums(u, v, axis):
        ends = {"axis": axis, "prepend": dtype(0), "append": dtype(0)}
        total = v + 0
        for _ in range(2):
            total += np.diff(u, 2, **ends)
        total -= np.diff(total, 2, **ends)
        lone = np.diff(u, axis=axis, prepend=dtype(0))
        return (
            total,
            v - np.diff(u * 2, 2, **ends),
            np.diff(u, 2, **ends) + np.diff(v, 2, **ends),
            np.diff(u, 2, **ends) * v - np.diff(u, axis=axis, append=dtype(0)),
            lone,
        )

    arrays = sample(shape, dtype), sample(shape, dtype, seed=1)
    for split, axis in itertools.product((0, 2), range(3)):
        tensors = [sw.shard_tensor(array, mesh, [sw.Shard(split)]) for array in arrays]
        results = sums(*tensors, axis)
        for found, expected in zip(
            (*results, *sums(*tensors, axis), *tensors), (*sums(*arrays, axis) * 2, *arrays), strict=True
        ):
            np.testing.assert_array_equal(found.numpy(), expected)


@pytest.mark.parametrize("copied_below", [0, np.inf])
@pytest.mark.parametrize("dtype", [bool, np.int8, np.float64])
def test_the_plain_kernel_handles_every_kind_of_edge(monkeypatch, dtype, copied_below):
    monkeypatch.setattr(plain, "_COPIED_BELOW_BYTES", copied_below)
    for n, length, *around in itertools.product((1, 2, 3), (0, 2, 7), *[range(3)] * 4):
        head, before, after, tail = (sample((2, count, 3), dtype, seed) for seed, count in enumerate(around))
        own = sample((2, length, 3), dtype, seed=4)
        whole = np.concatenate([np.zeros_like(head), before, own, after, np.zeros_like(tail)], 1)
        if (expected := np.diff(whole, n, 1)).size:
            stencil = Stencil(n, 1, (around[0], around[3]), *around[1:3])
            halo = np.concatenate([before, after], 1)
            found = plain.difference(own, halo, np.ones_like(expected), stencil)
            np.testing.assert_array_equal(found, expected)
