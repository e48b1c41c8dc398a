import numpy as np
import pytest

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.errors import FallbackWarning
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

pytestmark = pytest.mark.ranks(2)
A, B = sample((5, 3)), sample((5, 3), seed=1)


def address(x):
    return x.local.ctypes.data


@pytest.mark.ranks(4)
def test_the_target_keeps_its_layout_and_dtype():
    layouts = list(all_layouts(world_meshes()[-1], 2))
    for mine, other in zip(layouts, layouts[7:] + layouts[:7], strict=True):
        x = before = distribute(A.astype("f4"), mine)
        x += distribute(B, other)
        x **= 2
        assert x is before and x.dist_attr is mine
        assert_same(x, ((A + B) ** 2).astype("f4"))


def test_memory_is_reused_unless_another_tensor_shares_it(mesh):
    a, b = sample((5000, 3)), sample((5000, 3), seed=1)
    x = sw.shard_tensor(a, mesh, [Shard(0)])
    where = address(x)
    x += b
    x *= 2
    np.negative(x, out=x)
    assert address(x) == where
    twin, view = x.copy(), x.local
    x += 1
    assert_same(twin, -2 * (a + b))
    assert np.array_equal(view, twin.local)


@pytest.mark.parametrize("other", [[Replicate()], [Shard(0)], [Partial()]])
def test_adding_to_a_partial_sends_nothing(mesh, other):
    p, y = distribute(A, sw.DistAttr(mesh, [-1, -1], [0])), sw.shard_tensor(B, mesh, other)
    with sw.comm_log() as log, sw.no_implicit_comm():
        p += y
        p -= 4
        p *= 2
    assert not log.events and p.placements == (Partial(),)
    assert_same(p, 2 * (A + B - 4))


def test_a_refused_write_changes_nothing(mesh):
    x = sw.arange(4, mesh, [Shard(0)])
    for other, error in [(0.5, TypeError), (np.ones((2, 4), int), ValueError), (np.ones(3, int), ValueError)]:
        with pytest.raises(error) as caught:
            x += other
        assert isinstance(caught.value, sw.ShardwiseError)
    with pytest.raises(TypeError, match="cannot cast"):
        x /= 2
    assert x.tolist() == [0, 1, 2, 3]
    assert np.divide(x, 2, out=x, casting="unsafe").tolist() == [0, 0, 1, 1]


def test_writes_through_a_selection_arrive_or_raise(mesh):
    x = sw.ones((4,), mesh, [Shard(0)])
    x[1:3] += 100
    for write in (
        lambda: np.add(1, x[:2], out=x[2:]),
        lambda: np.copyto(x[:2], 0),
        lambda: np.cumsum(x[:2], out=x[2:]),
    ):
        with pytest.raises(sw.ShardwiseError, match="result of indexing"):
            write()
    assert x.tolist() == [1, 101, 101, 1]


def test_out_may_be_a_plain_array(mesh):
    x, plain = sw.shard_tensor(A, mesh, [Shard(0)]), B.copy()
    same = plain
    with pytest.warns(FallbackWarning, match="into a plain array"):
        plain -= x
    assert plain is same and np.array_equal(plain, B - A)
    x.requires_grad = True
    with pytest.raises(sw.ShardwiseError, match="lose the gradient"):
        plain -= x


def test_out_alone_may_be_distributed(mesh):
    x = sw.zeros((5, 3), mesh, [Shard(1)])
    assert np.add(A, B, out=x) is x and x.placements == (Shard(1),)
    assert_same(x, A + B)
    assert_same(np.clip(A, 0, 1, out=x), A.clip(0, 1))
    assert_same(np.add(1, 2, out=x), np.full((5, 3), 3.0))


def test_methods_take_out(mesh):
    x, total = sw.shard_tensor(A, mesh, [Shard(0)]), sw.zeros(3, mesh)
    assert x.sum(0, out=total) is total
    assert_same(total, A.sum(0))
    with pytest.raises(ValueError, match="out= has"):
        np.sum(x, out=total)


def test_copyto(mesh):
    x = sw.shard_tensor(A, mesh, [Shard(0)])
    np.copyto(x, B[0], where=A > 0)
    assert_same(x, np.where(A > 0, B[0], A))
    np.copyto(x, 2)
    assert_same(x, np.full((5, 3), 2.0))


def test_an_overwritten_tensor_forgets_its_history(mesh):
    w = sw.shard_tensor(A, mesh, [Shard(0)], requires_grad=True)
    y = 2 * w
    np.exp(w.detach(), out=y)
    (y + w).sum().backward()
    assert_same(w.grad, np.ones((5, 3)))
    with pytest.raises(sw.ShardwiseError, match="no_grad"):
        w += 1


def test_backward_sees_values_from_before_a_write(mesh):
    w = sw.shard_tensor(A, mesh, [Shard(0)], requires_grad=True)
    y = np.exp(w)
    y *= y
    y += 1
    y.sum().backward()
    assert_same(w.grad, 2 * np.exp(2 * A))


def test_no_implicit_comm_covers_the_way_to_the_target(mesh):
    x, total = sw.shard_tensor(A, mesh, [Shard(0)]), sw.zeros(3, mesh)
    with sw.no_implicit_comm(), pytest.raises(sw.ShardwiseError, match="no_implicit_comm"):
        np.sum(x, 0, out=total)


def test_what_is_made_during_an_edit_does_not_see_the_rest_of_it(mesh):
    x = sw.shard_tensor(A, mesh, [Shard(0)])
    with x.edit_local() as block:
        block += 1
        made = [x.copy(), x.detach(), x.T.T, x[:], x.reshape(5, 3)]
        block += 1
    assert type(x) is sw.DistTensor
    assert_same(x, A + 2)
    for tensor in made:
        assert_same(tensor, A + 1)
