"""No write, gradient or gather goes unmentioned, and right programs get no warning."""

import warnings

import numpy as np
import pytest
import scipy.linalg

import shardwise as sw
from shardwise import Partial, Shard
from shardwise.errors import GatherWarning, LostGradientWarning, LostWriteWarning
from tests.support import assert_same

pytestmark = pytest.mark.filterwarnings("error", "ignore::shardwise.FallbackWarning")
WHOLE = np.arange(8.0).reshape(4, 2)

LOST = [
    "u = m[1:-1]; u += 1",
    "for row in m: row *= 2",
    "for column in m.T: column *= 2",
    "m.T[0] = 9",
    "m.T[0] += 1",
    "m.ravel()[3] = 0",
    "m.reshape(2, 4).fill(0)",
    "m[1:].reshape(-1)[0] = 9",
    "u = m[1:]; np.multiply(u, 2, out=u)",
    "np.negative(m.T, out=m.T)",
    "np.copyto(np.flip(m), 1)",
    "np.expand_dims(m, 0)[0, 1] = 9",
    "np.swapaxes(m, 0, 1).sort(0); np.swapaxes(m, 0, 1)[0] = 9",
    "a, b = np.split(m, 2); b -= 1",
    "u = np.vsplit(m, 2)[1]; u -= 1",
    "u = m.real; u += 1",
    "u = m[np.argmax(m[:, 0])]; u += 1",
    "np.einsum('ii->i', m[:2])[...] = 9",
    "np.put(m.T, 0, 9)",
    "a, b = m[0], m[1]; a += 1; b += 1; m[0] = a",
]
KEPT = [
    "m[1:3] += 1",
    "m[m > 2] += 1",
    "m[[0, 2]] *= 2",
    "u = m[1:].copy(); u += 1",
    "u = m[1:]; u += 1; m[1:] = u",
    "u = m[1:]; u += 1; m[1:] = u * 2",
    "u = m.T; u += 1; m[...] = u.T",
    "a, b = m[0], m[1]; a += 1; b += 1; m[0] = a; m[1] = b",
    "s = m[0, 0]; s += 1",
    "m.flatten()[0] = 9",
    "m.T.ravel()[0] = 9",
    "np.take(m, 1, axis=0)[0] = 9",
    "np.roll(m, 0)[0] = 9",
    "u = (m * 2)[1:]; u += 1",
    "u = np.einsum('ij->i', m); u += 1",
    "b = m[m > 2]; b[0] = 9; m[0] = b[:2]",
    "b = m[[3, 1], 0]; b.sort(); m[0] = b",
]


def ran(code, m):
    exec(code, {"np": np, "m": m})
    return m + 0


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda fn: fn, sw.compile], ids=["eager", "compiled"])
def test_a_write_warns_exactly_if_numpy_would_give_another_result(mesh, wrap):
    for code in LOST + KEPT:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", LostWriteWarning)
            result = wrap(ran)(code, sw.shard_tensor(WHOLE, mesh, [Shard(0)])).numpy()
        is_lost = not np.array_equal(result, ran(code, WHOLE.copy()))
        assert is_lost == (code in LOST), code
        assert [(w.category, w.filename) for w in caught] == [(LostWriteWarning, "<string>")] * is_lost, code


def test_a_lost_write_warns_once_a_line_and_only_if_the_original_is_used(mesh):
    m = sw.shard_tensor(WHOLE, mesh)
    part = m[1:]
    part += 1
    assert_same(part, WHOLE[1:] + 1)
    with pytest.warns(LostWriteWarning, match="add changed a slice.* used at test_warnings.py") as caught:
        m.numpy()
    assert len(caught) == 1
    assert_same(m, WHOLE)
    with pytest.warns(LostWriteWarning) as caught:
        for _ in range(3):
            with m.T.edit_local() as block:
                block[...] = 0
            m.sum()
    assert len(caught) == 1


@pytest.mark.ranks(2)
def test_large_implicit_gathers(mesh):
    x, out = sw.ones((512, 256), mesh, [Shard(0)]), np.empty((512, 256))
    with pytest.warns(GatherWarning, match="1,048,576 bytes") as caught:
        for _ in range(2):
            out[...] = x
            np.asarray(x)
            scipy.linalg.norm(x)
    assert [w.filename for w in caught] == [__file__] * 3
    assert "scipy's norm" in str(caught[2].message)
    assert not issubclass(GatherWarning, sw.FallbackWarning)
    assert x.numpy().all() and x.tolist() and np.asarray(x[1:]).all() and out.all()
    assert np.asarray(x.reshard(None)).all() and np.asarray(x.reshard([Partial()])).all()


@pytest.mark.ranks(2)
def test_a_gradient_cut_by_local(mesh):
    def joined(block):
        return sw.from_local(block, mesh, [Shard(0)], shape=(4,))

    w = sw.ones(4, mesh, [Shard(0)], requires_grad=True)
    h = w * 3
    with pytest.warns(LostGradientWarning, match="detach"):
        y = joined(h.local**2) + h
    with pytest.warns(LostGradientWarning):
        sw.from_local(w.local**2, mesh, [Shard(0)], shape=(4,))
    y.sum().backward()
    assert_same(w.grad, np.full(4, 3.0))


@pytest.mark.ranks(2)
def test_local_for_logs_and_by_intent_is_quiet(mesh):
    w, log = sw.ones(4, mesh, [Shard(0)], requires_grad=True), []
    for _ in range(2):
        h = w * sw.from_local(np.ones(2), mesh, [Shard(0)], shape=(4,))
        sw.from_local(h.detach().local ** 2, mesh, [Shard(0)], shape=(4,))
        sw.from_local(h.local > 0, mesh, [Shard(0)], shape=(4,))
        h.sum().backward()
        with sw.no_grad():
            sw.from_local(w.local, mesh, [Shard(0)], shape=(4,))
        log.append(h.local.sum() + w.local.sum())
    sw.from_local(w.local - w.grad.local, mesh, [Shard(0)], shape=(4,), requires_grad=True)
    assert log == [4, 4]


def test_masked_operands_are_refused(mesh):
    x, masked = sw.ones(4, mesh), np.ma.masked_equal([1.0, 1, -999, 1], -999)
    for use in (np.multiply, np.add.outer, np.dot, lambda *both: np.concatenate(both)):
        with pytest.raises(TypeError, match="no mask"):
            use(x, masked)
    assert_same(x * np.ma.array([1.0, 2, 3, 4]), np.arange(1.0, 5))
