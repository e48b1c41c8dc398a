import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.errors import FallbackWarning
from shardwise.ops import fallback
from tests.support import assert_same, sample

pytestmark = [pytest.mark.ranks(3), pytest.mark.filterwarnings("ignore::shardwise.errors.FallbackWarning")]
A = sample((6, 3))


@pytest.fixture
def x(mesh, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    return sw.shard_tensor(A, mesh, [Shard(0)])


def test_it_warns_once_at_the_users_line_and_is_logged(x):
    with pytest.warns(FallbackWarning, match="hypot.reduce.*144 bytes") as caught, sw.comm_log() as log:
        results = [np.hypot.reduce(x) for _ in range(2)]
    assert [warning.filename for warning in caught] == [__file__]
    assert [(event.op, event.kind, event.bytes_received) for event in log.events] == [
        ("hypot.reduce", "all_gather", 96)
    ] * 2
    assert_same(results[1], np.hypot.reduce(A))


def test_replicated_inputs_need_no_warning(mesh, recwarn):
    assert_same(np.linalg.det(sw.shard_tensor(A[:3], mesh)), np.linalg.det(A[:3]))
    assert not recwarn


def test_the_limit_refuses_before_anything_moves(x):
    previous = sw.set_fallback_limit(143)
    try:
        with sw.comm_log() as log, pytest.raises(sw.ShardwiseError, match="set_fallback_limit"):
            np.hypot.reduce(x)
    finally:
        sw.set_fallback_limit(previous)
    assert previous == 256 * 2**20 and not log.events
    with pytest.raises(ValueError, match="number of bytes"):
        sw.set_fallback_limit("1 GiB")


def test_no_implicit_comm_forbids_it(x):
    with sw.no_implicit_comm(), pytest.raises(sw.ShardwiseError, match="no_implicit_comm"):
        np.hypot.reduce(x)


def test_nested_arguments_and_results(x):
    assert_same(np.polydiv(x[0], [x[1, 0], 2])[1], np.polydiv(A[0], [A[1, 0], 2])[1])
    assert_same(np.linalg.svd(x[:3], hermitian=True).S, np.linalg.svd(A[:3], hermitian=True).S)
    assert np.array2string(x) == np.array2string(A)


def test_options_and_methods_without_a_rule(x):
    assert_same(np.linalg.cond(x[:3], 1), np.linalg.cond(A[:3], 1))
    assert_same(np.histogram(x, "auto")[0], np.histogram(A, "auto")[0])
    assert_same(np.hypot.reduceat(x, [0, 4]), np.hypot.reduceat(A, [0, 4]))
    assert_same(np.hypot.reduce(x), np.hypot.reduce(A))


def test_ranks_outside_the_mesh_learn_the_shape():
    x = sw.shard_tensor([0, 0, 1, -3], sw.ProcessMesh([2, 1]), [Shard(0)])
    found = np.roots(x)
    assert found.mesh == x.mesh and (found.local is None) == (sw.rank() == 0)
    assert_same(found, [3.0])


def test_a_gradient_is_refused_and_not_dropped(x):
    x.requires_grad = True
    loss = np.hypot.reduce(x).sum() + x.sum()
    with pytest.raises(sw.ShardwiseError, match="reduce has no gradient"):
        loss.backward()


@pytest.mark.parametrize(
    "change",
    [
        lambda a: np.put(a, [0, 17], [7, 8]),
        lambda a: np.fill_diagonal(a, 0),
        lambda a: np.putmask(a, a > 0, 5),
        lambda a: np.place(arr=a, mask=A > 0, vals=[1, 2]),
        lambda a: np.put_along_axis(a, np.zeros((6, 1), int), 9, 1),
        lambda a: np.add.at(a, [0, 0, 5], 1),
        lambda a: np.median(np.stack([a, -a, 2 * a]), axis=0, out=a),
        lambda a: np.nan_to_num(np.divide(a, 0.0, out=a), copy=False),
    ],
)
def test_writes_reach_the_tensor_and_no_other(x, change):
    twin, expected = x.copy(), A.copy()
    with np.errstate(all="ignore"):
        change(x)
        change(expected)
    assert x.placements == (Shard(0),)
    assert_same(x, expected)
    assert_same(twin, A)


def test_ranks_do_not_race_for_a_file(x, tmp_path):
    with pytest.raises(sw.ShardwiseError, match="save_npy"):
        np.save(tmp_path / "x.npy", x)


def test_questions_about_shape_and_dtype_send_nothing(x):
    with sw.comm_log() as log:
        answers = np.ndim(x), np.size(x), np.size(x, -1), np.result_type(x, 1j), np.iscomplexobj(x)
    assert answers == (2, 18, 3, complex, False) and not log.events
