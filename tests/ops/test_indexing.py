import itertools

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.ops.indexing import gather as selection
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

SHAPE = (5, 3, 4)
A = sample(SHAPE)
s_ = np.s_
KEYS = [
    *(s_[1:4], s_[::-2], s_[3], s_[-1, ::2], s_[..., 1:], s_[None, 2:, None, 0], s_[2:2]),
    *(s_[4, 2, 3], s_[...], ()),
    *(s_[[4, 0, 0, -1]], s_[:, [2, 0]], s_[[0, 3], :, [1, 2]], s_[1, :, [0, 3]], s_[:, 1, [0, 3]], s_[[]]),
    *(s_[[[0], [4]], [1, 2]], s_[1:, [0, 1], ..., [1, 1]], s_[np.array(2)], s_[True], s_[:, False]),
    *(A > 0, A[:, 0, 0] > 0, A > 9, s_[:, A[0] > 0], s_[1, :, A[0, 0] > 0]),
    *(s_[A[:, :, 0] > 0, [1]], s_[::2, A[0, :, 0] > -9]),
]  # fmt: skip


def layouts(ndim):
    return [attr for mesh in world_meshes() for attr in all_layouts(mesh, ndim)]


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("number", range(len(KEYS)))
def test_reading_and_writing_match_numpy(number):
    key = KEYS[number]
    picked = A[key]
    values, weights = sample(picked.shape, seed=1), sample(SHAPE, seed=2)
    cases = list(zip(layouts(3), itertools.cycle(reversed(layouts(picked.ndim))), strict=False))
    for attr, other in cases if len(cases) < 9 else cases[number % 3 :: 3]:
        x = distribute(A, attr, requires_grad=True)
        assert_same(x[key], picked)
        (x[key] * values).sum().backward()
        expected = np.zeros(SHAPE)
        np.add.at(expected, key, values)
        assert_same(x.grad, expected)

        spread = (
            distribute(values, other).reshard(None, mesh=attr.mesh)
            if other.mesh != attr.mesh
            else distribute(values, other)
        )
        spread.requires_grad = True
        for value, plain in [(7, 7), (values, values), (spread, values)]:
            source = distribute(A, attr, requires_grad=True)
            x, expected = source.copy(), A.copy()
            x[key] = value
            expected[key] = plain
            assert x.dist_attr is attr
            assert_same(x, expected)
            assert_same(source, A)
        (x * weights).sum().backward()
        turns = np.full(SHAPE, -1)
        turns[key] = np.arange(picked.size).reshape(picked.shape)
        assert_same(source.grad, np.where(turns < 0, weights, 0))
        assert_same(
            spread.grad, np.where(turns[key] == np.arange(picked.size).reshape(picked.shape), weights[key], 0)
        )


@pytest.mark.ranks(4)
def test_distributed_masks_and_indices():
    a, ids = sample((7, 3)), np.array([6, 0, 3, 3, -2])
    for attr in layouts(2):
        x = distribute(a, attr)
        assert_same(x[x > 0], a[a > 0])
        assert_same(x[sw.shard_tensor(ids, attr.mesh, {0: Shard(0)})], a[ids])
        for found, expected in zip(np.nonzero(x > 0), np.nonzero(a > 0), strict=True):
            assert_same(found, expected)
        x[x > 0] *= 2
        assert_same(x, np.where(a > 0, 2 * a, a))


@pytest.mark.ranks(3, 4)
def test_large_picks_are_split_evenly(mesh, monkeypatch):
    monkeypatch.setattr(selection, "SPLIT_FROM_BYTES", 1)
    a, order = sample((23, 2)), np.random.default_rng(0).permutation(23)
    x = sw.shard_tensor(a, mesh, [Shard(0)])
    shuffled = x[order]
    assert shuffled.placements == [Shard(0)]
    assert_same(shuffled, a[order])
    columns = np.stack([order, order[::-1]], axis=1)
    assert_same(np.take_along_axis(x, columns, 0), np.take_along_axis(a, columns, 0))
    y = sw.zeros(a.shape, mesh, [Shard(0)])
    y[order] = shuffled
    assert_same(y, a)


@pytest.mark.ranks(4)
@pytest.mark.parametrize(
    "shift", [lambda x: x[1:], lambda x: x[:-1], lambda x: np.roll(x, 1, 0), lambda x: np.pad(x, 1)]
)
def test_a_shift_moves_only_its_boundary(mesh, shift):
    a = sample((40, 3))
    x = sw.shard_tensor(a, mesh, [Shard(0)])
    with sw.comm_log() as log:
        shifted = shift(x)
    assert log.bytes_received <= a[0].nbytes
    assert shifted.placements == [Shard(0)]
    assert_same(shifted, shift(a))


@pytest.mark.ranks(2)
def test_a_write_reaches_no_other_tensor(mesh):
    a = sample((6, 2))
    x = sw.shard_tensor(a, mesh, [Shard(1)])
    rows, flipped, block = x[2:4], x.T, x.local
    x[1:] = x[:-1]
    assert_same(x, a[[0, 0, 1, 2, 3, 4]])
    assert_same(rows, a[2:4])
    assert_same(flipped, a.T)
    np.testing.assert_array_equal(block, a[x.local_slices])
    with pytest.raises(sw.ShardwiseError, match="copy"):
        x[2:4][0] = 0
    rows = rows.copy()
    rows[0] = 0
    assert_same(rows, a[2:4] * [[0], [1]])


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "key", [5, s_[0, 0, 0], s_[..., ...], [0, 5], [-6], 1.5, [0.5], np.ones(4, bool), s_[[0, 1], [0, 1, 0]]]
)
def test_a_bad_index_raises_on_every_rank_and_changes_nothing(mesh, key):
    a = sample((5, 2))
    x = sw.shard_tensor(a, mesh, [Shard(0)])
    for attempt in (lambda: x[key], lambda: x.__setitem__(key, 0)):
        with pytest.raises(IndexError) as caught:
            attempt()
        assert isinstance(caught.value, sw.ShardwiseError)
    assert_same(x, a)


@pytest.mark.ranks(2)
def test_a_number_that_does_not_fit_is_our_error_and_numpys(mesh):
    x = sw.ones(3, mesh, [Shard(0)], dtype=np.uint8)
    for attempt in (lambda: x.__setitem__(0, 300), lambda: x + 300, lambda: (x + 1, x + 1, x + 300)):
        with pytest.raises(OverflowError) as caught:
            attempt()
        assert isinstance(caught.value, sw.ShardwiseError)
    assert round(x.mean() / 3, 2) == 0.33
