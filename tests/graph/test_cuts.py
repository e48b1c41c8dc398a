"""The traps of putting work off: errors, scopes, threads, and ranks that cut or keep differently."""

import threading
import warnings

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.errors import UsageError
from shardwise.runtime.call import Call
from tests.support import assert_same, sample

pytestmark = pytest.mark.ranks(3)
A = sample((7, 4))


@pytest.fixture
def x(mesh):
    return sw.shard_tensor(A, mesh, [Shard(0)])


@sw.define_op("refuses_large", "...->...")
def refuses_large(x):
    if (x > 100).any():
        raise ArithmeticError("too large")
    return x


def divided_by_zero(x):
    with np.errstate(divide="raise"):
        return (x + 99) / 0.0


@pytest.mark.parametrize(
    ("fail", "error"),
    [
        (lambda x: sw.embedding(np.array([9]), x), IndexError),
        (lambda x: x[np.array([9])], IndexError),
        (lambda x: np.linalg.cholesky(-(x.T @ x)), np.linalg.LinAlgError),
        (lambda x: x.astype(np.uint8) + 300, OverflowError),
        (lambda x: x.astype(int) ** -1, ValueError),
        (lambda x: refuses_large(x + 1000), ArithmeticError),
        (divided_by_zero, FloatingPointError),
    ],
)
def test_an_error_in_the_data_is_raised_where_try_can_catch_it(x, fail, error):
    @sw.compile
    def fn(x):
        before = x * 2
        try:
            fail(abs(x))
        except error:
            return before + 1

    for _ in range(2):
        assert_same(fn(x), A * 2 + 1)


def test_what_came_before_an_exception_has_happened(x):
    @sw.compile
    def fn(x):
        x += x.sum()
        raise KeyError

    with pytest.raises(KeyError):
        fn(x)
    assert_same(x, A + A.sum())


def test_a_failure_in_the_program_names_the_line_and_the_lost_value(x, monkeypatch):
    kept = []

    def fn(x):
        kept.append(np.cbrt(x[:, :3]))

    def fail(call, *_, compute=Call._compute):
        if call.op.name == "cbrt":
            raise MemoryError
        return compute(call, *_)

    monkeypatch.setattr(Call, "_compute", fail)
    with pytest.raises(MemoryError, match=f"cbrt.* test_cuts.py:{fn.__code__.co_firstlineno + 1}"):
        sw.compile(fn)(x)
    with pytest.raises(UsageError, match="lost"):
        kept[0].numpy()
    assert_same(x, A)


def test_modes_count_as_they_were_when_the_op_was_called(x):
    @sw.compile
    def fn(x, quiet):
        total = np.exp(x.sum())
        with np.errstate(divide="ignore" if quiet else "warn"), sw.no_implicit_comm():
            infinite = x / 0.0
        return total, infinite

    for quiet in (True, False, True):
        with warnings.catch_warnings(record=True, action="always") as caught:
            fn(x, quiet)
        assert len(caught) == (not quiet)


def test_a_log_or_profile_inside_sees_its_own_ops_and_this_calls_lines(x):
    def fn(x, first):
        before = np.exp(x.sum())
        with sw.comm_log() as log, sw.profile() as profile:
            if first:  # noqa: SIM108  (the lines differ)
                whole = x.reshard(None)
            else:
                whole = x.reshard(None)
            np.tanh(x, out=x.copy())
        return before + whole, log.events, {row.op for row in profile.rows}

    compiled = sw.compile(fn)
    for first in (True, False):
        _, events, ops = compiled(x, first)
        assert events == fn(x, first)[1] and "exp" not in ops and "reshard" in ops


def merged_sums(x, peek=lambda _: None):
    total, squares = x.sum() / 9, (x * x).sum() / 99
    first = np.exp(total)
    peek(first)
    second = np.exp(squares)
    rows = (x.T @ x).reshard(None)
    peek(rows)
    return first + second, rows.reshard([Shard(0)])


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("readers", [(0,), (1, 2), (0, 1, 2)])
def test_a_read_on_some_ranks_only(x, readers, strict, monkeypatch):
    monkeypatch.setattr("shardwise.comm.settings.settings.strict", strict)
    step = sw.compile(merged_sums)
    for reads in (False, True, False):
        found = step(x, lambda y, reads=reads: y.local if reads and sw.rank() in readers else None)
        for result, expected in zip(found, merged_sums(x), strict=True):
            assert_same(result, expected.numpy())
    with sw.comm_log() as log:
        step(x)
    assert log.counts == {"all_reduce": 1, "reduce_scatter": 1}


def test_a_read_on_a_sub_mesh_and_ops_on_one_rank(x):
    pair = sw.ProcessMesh([0, 1])

    @sw.compile
    def fn(x):
        mean = np.exp(x.mean())
        total = x.reshard([Shard(0)], pair).sum()
        seen = float(total) if sw.rank() in pair else None
        extra = (x * 3).local if sw.rank() == 2 else None
        return mean + np.exp(x.sum()), seen, extra

    for _ in range(2):
        result, seen, _ = fn(x)
        assert_same(result, np.exp(A.mean()) + np.exp(A.sum()))
        assert seen == (pytest.approx(A.sum()) if sw.rank() in pair else None)


def test_one_rank_keeps_what_the_others_drop(x):
    kept = []

    @sw.compile
    def fn(x, keeps):
        results = merged_sums(x, kept.append if keeps else lambda _: None)
        unused = x.reshard(None)
        return results, unused if keeps else None

    plain = [result.numpy() for result in fn(x, False)[0]]
    results, whole = fn(x, sw.rank() == 1)
    assert results[0].numpy().tobytes() == plain[0].tobytes()
    np.testing.assert_allclose(results[1].numpy(), plain[1])
    if sw.rank() == 1:
        np.testing.assert_array_equal(whole.local, A)
        np.testing.assert_allclose(kept[1].local, A.T @ A)


def test_a_kept_product_does_not_part_the_replicas(mesh):
    x, dout, dw = (sw.shard_tensor(sample(s, "f4"), mesh) for s in [(900, 70), (900, 80), (70, 80)])

    @sw.compile
    def fn(keeps):
        product = x.T @ dout
        return dw + product, product if keeps else None

    blocks = sw.from_local(fn(sw.rank() == 0)[0].local[None], mesh, [Shard(0)]).numpy()
    assert (blocks == blocks[0]).all()


def test_a_recorder_and_the_modes_belong_to_one_thread(x):
    w, seen = sw.shard_tensor(A, x.mesh, [Shard(0)], requires_grad=True), []

    def other(pending):
        with sw.no_grad():
            seen.append((pending + 1).local)
            entered.set()
            leave.wait(10)

    entered, leave = threading.Event(), threading.Event()

    @sw.compile
    def fn(x):
        thread = threading.Thread(target=other, args=(x * 2,))
        thread.start()
        entered.wait(10)
        result = w * 3
        leave.set()
        thread.join()
        return result

    assert fn(x).requires_grad
    np.testing.assert_array_equal(seen[0], x.local * 2 + 1)
    assert fn.program.op_counts == {"multiply": 2}


def test_blocks_that_the_caller_changes_afterwards(x):
    @sw.compile
    def fn(x):
        block = np.ones(x.local.shape)
        doubled = sw.from_local(block, x.mesh, [Shard(0)], shape=x.shape) * 2 + x
        block[:] = 0
        with x.edit_local() as own:
            own += 1
            during = x * 1
            own += 1
        return doubled, during

    doubled, during = fn(x)
    assert_same(doubled, A + 2)
    assert_same(during, A + 1)
    assert_same(x, A + 1 + 1)
