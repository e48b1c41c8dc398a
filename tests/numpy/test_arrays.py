"""Placement, scalars, printing, and how the layer meets the rest of shardwise."""

import copy
import json
import math
import pickle

import numpy as np
import pytest

import shardwise as sw
import shardwise.numpy as snp
from shardwise import Partial, Replicate, Shard
from shardwise.errors import ArgumentError, UsageError
from tests.support import assert_same, sample

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def small_threshold(split_from):
    split_from(1024)


@pytest.mark.parametrize("module", ["", "linalg", "fft", "random"])
def test_every_name_is_there(module):
    theirs, ours = (getattr(np, module), getattr(snp, module)) if module else (np, snp)
    assert set(ours.__all__) == set(theirs.__all__) and set(dir(theirs)) <= set(dir(ours))
    # Some of NumPy's submodules are slow to import, or warn.
    assert all(hasattr(ours, name) for name in set(theirs.__all__) & set(vars(theirs)))
    assert snp.float32 is np.float32 and snp.ma is np.ma and snp.linalg.LinAlgError is np.linalg.LinAlgError


def test_the_threshold_is_checked():
    with pytest.raises(ArgumentError, match="distribute_from is a number of bytes"):
        sw.configure(distribute_from=-1)
    sw.configure(distribute_from=0)
    assert snp.zeros(1).placements == [Shard(0)]
    sw.configure(distribute_from=math.inf)
    assert snp.zeros(10**6).placements == [Replicate()]


CREATED = """
zeros((50, 7)); ones((3, 100), int, 'F'); full((50, 7), 2.5); full((50, 7), arange(7)); eye(40, 50, 3)
identity(40); tri(40, 30, -2); arange(500); arange(0.5, 90, 0.25, dtype=float32); arange(stop=400, step=2)
linspace(0, 1, 300); linspace(0, 2, 300, False, True)[0]; logspace(0, 2, 300); indices((30, 20))
meshgrid(arange(30), linspace(0, 1, 40))[0]; meshgrid(arange(300), arange(4), [1, 2], indexing='ij')[1]
fromfunction(lambda i, j: i - 2 * j, (30, 20), dtype=int); mgrid[0:30, 0:1:20j]; mgrid[:400]
array(list(range(400))); asarray(numpy.ones((30, 20)).T); zeros_like(arange(3), shape=(40, 40))
ones_like(zeros((50, 7)).T); full_like(zeros((50, 7))[1:], 3, int); arange(30)[:, None] * arange(20.0)
outer(arange(30), arange(20)); add.outer(arange(30), arange(20)); tile(arange(20), (30, 2)); diag(arange(40))
ones((30, 2)) @ ones((2, 20)); dot(ones((30, 2)), ones((2, 20))); array([ones((50, 7)), zeros((50, 7))])
geomspace(1, 9, 300); vander(arange(30.0), 6); arange(5)[zeros((50, 7), int)]; pad(ones((3, 3)), 9)
"""


@pytest.mark.ranks(3)
def test_large_arrays_are_split_with_no_traffic():
    for text in CREATED.strip().replace("\n", "; ").split("; "):
        expected = eval(text, {**vars(np), "numpy": np})
        with sw.comm_log() as log:
            made = eval(text, {**vars(snp), "add": snp.add, "float32": snp.float32, "numpy": np})
        assert not log.events, text
        assert made.local.size < 0.4 * made.size, text
        assert_same(made, expected)
        assert made.strides == expected.strides, text


@pytest.mark.ranks(2)
def test_small_arrays_and_other_dtypes_are_numpys_own():
    with sw.comm_log() as log:
        a = snp.arange(6.0)
        memoryview(a[::2])[1] = 9.0
        assert isinstance(a, np.ndarray) and a[2] == 9 and type(a.sum()) is np.float64
        assert a.base is None and a[1:].base is a and snp.asarray(a) is a and snp.add(a, 1, out=a) is a
        assert repr([a[:2], snp.array(["x"] * 999)[:1]]) == "[array([1., 2.]), array(['x'], dtype='<U1')]"
        assert a.placements == [Replicate()] and a.local.shape == (6,) and type(a.numpy()) is np.ndarray
        assert a.reshard([Shard(0)]).local.shape == (3,)
        days = snp.arange("2020-01", "2022-01", dtype="datetime64[D]")
        assert snp.zeros(500, [("x", int)])["x"].sum() == 0 and str(days[-1]) == "2021-12-31"
        assert pickle.loads(pickle.dumps(a)).tolist() == a.tolist()
    assert not log.events
    limit = sw.set_fallback_limit(0)
    try:
        with pytest.raises(UsageError, match="gathers all 4,000 bytes"):
            snp.arange(500).astype(str)
        assert snp.arange(500)[-2:].astype(str).tolist() == ["498", "499"]
    finally:
        sw.set_fallback_limit(limit)


def reductions(a):
    total, flag, top = a.sum(), (a > 3).any(), a.argmax()
    kept = total
    total += 1
    element = a[1, 2]
    a[1, 2] = -1
    return kept, total, flag, top, element, a.astype(np.float32).max() * 2.0


@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda f: f, sw.compile], ids=["eager", "compiled"])
def test_reductions_and_elements_are_scalars(wrap):
    values = np.arange(200.0).reshape(40, 5)
    found = wrap(reductions)(snp.array(values))
    with sw.comm_log() as log:
        for ours, theirs in zip(found, reductions(values), strict=True):
            for show in (str, repr, hash, float, bool, np.ndim, lambda x: f"{x:>9} {x.item()} {x.dtype}"):
                assert show(ours) == show(theirs)
            assert snp.isscalar(ours) and not isinstance(ours, snp.ndarray) and copy.copy(ours) == theirs
            with pytest.raises(TypeError):
                ours[...] = 0
    assert not log.events
    assert list(range(300))[found[3]] == 199 and round(found[0], 1) == 19900
    assert json.dumps(snp.ones(500).sum()) == "500.0"


@pytest.mark.ranks(3)
def test_printing_gives_numpys_text_and_fetches_what_it_shows():
    for values in (sample((300, 40)), sample(2000, np.int32), sample((4, 30, 30), np.complex64)):
        a = snp.array(values)
        for view in (lambda x: x, lambda x: x.T[::-1], lambda x: x[: len(x) * 2 // 3]):
            with sw.comm_log() as log:
                texts = str(view(a)), repr(view(a)), f"{view(a)}", snp.array2string(view(a), edgeitems=2)
            b = view(values)
            assert texts == (str(b), repr(b), f"{b}", np.array2string(b, edgeitems=2))
            assert log.bytes_received <= 4 * 6**b.ndim * b.itemsize
    with snp.printoptions(precision=2, threshold=10**6):
        assert repr(a) == repr(values)


@pytest.mark.ranks(3)
def test_a_chain_of_views_costs_one_slice(mesh):
    values = sample((60, 50))
    a, x = snp.array(values), sw.shard_tensor(values, mesh, [Shard(0)])
    with sw.comm_log() as ours:
        view = a[::-1].T[1:][:, ::-1].T[2:]
        assert view.placements == [Shard(0)] and snp.shape(view) == (58, 49) and not ours.events
        view += a[:-2, 1:]
        a[1:] *= 2
    with sw.comm_log() as theirs:
        x[2:, 1:] += x[:-2, 1:]
        x[1:] *= 2
    assert ours.bytes_received == theirs.bytes_received and ours.counts == theirs.counts
    assert_same(a, x.numpy())


@pytest.mark.ranks(2)
def test_a_compiled_stencil_is_the_program_that_tensors_give(mesh):
    def with_views(u):
        inner, total = u[1:-1][:, 1:-1], 0
        for _ in range(3):
            inner[...] = (u[2:, 1:-1] + u[:-2, 1:-1]) / abs(inner).max()
            total += inner.sum()
        return total

    def with_slices(u):
        total = 0
        for _ in range(3):
            u[1:-1, 1:-1] = (u[2:, 1:-1] + u[:-2, 1:-1]) / abs(u[1:-1, 1:-1]).max()
            total += u[1:-1, 1:-1].sum()
        return total

    values = sample((30, 20))
    a, x = snp.array(values), sw.shard_tensor(values, mesh, [Shard(0)])
    ours, theirs = sw.compile(with_views), sw.compile(with_slices)
    assert float(ours(a)) == pytest.approx(with_views(values)) == float(theirs(x))
    assert_same(a, values)
    assert len(ours.program._parts) == 1
    assert ours.program.op_counts == theirs.program.op_counts


@pytest.mark.ranks(2)
def test_iteration_fetches_in_runs_and_sees_writes():
    a = snp.arange(1000)
    with sw.comm_log() as log:
        assert sum(a) == 499500
    assert len(log.events) < 20
    for position, element in enumerate(a[:20]):
        a[position + 1] += element
    assert a[:21].tolist() == np.arange(21).cumsum().tolist()


@pytest.mark.ranks(2)
def test_memory_is_described_as_by_numpy():
    def described(np):
        a = np.arange(600.0).reshape(30, 20).copy()
        z = a.astype(complex)
        z.imag[0, :3] = np.inf, np.nan, -np.inf
        z.view(float)[0, 6:8] = 5, 6
        z[0, :1].real.byteswap(inplace=True)
        b = a[:]
        b.shape = (20, 30)
        b[1, 0] = -1
        a.setflags(write=False)
        with pytest.raises(ValueError, match="read-only"):
            a[1:] += 1
        with pytest.raises(AttributeError):
            a.T.shape = (600,)
        with pytest.raises(IndexError):
            a[30]
        with pytest.raises(ValueError, match="ambiguous"):
            bool(a)
        with pytest.raises(ValueError, match="contiguous"):
            a.T.view(complex)
        shared = [np.shares_memory(a[::2], other) for other in (a[1::2], a[4], z, a.T)]
        flags = [(x.flags.c_contiguous, x.flags["F"], x.base is a) for x in (a, a.T, a[:, 1:], a.T + 1)]
        return shared, flags, str(z[0, :4]), a.item(30), a.item(1, 10), len(a), 5 in a, a.nbytes

    assert described(snp) == described(np)


@pytest.mark.ranks(4)
def test_tensors_come_and_go_with_no_traffic():
    values, grid = sample((6, 8)), sw.init_mesh((2, 2))
    x = sw.shard_tensor(values, grid, [Shard(1), Partial()])
    with sw.comm_log() as log:
        a = snp.asarray(x)
        assert a.placements == x.placements and a.mesh == grid and np.shares_memory(a.local, x.local)
    assert not log.events
    a = a.reshard([Shard(0), Shard(1)])
    a.T[2] = 0
    assert a.placements == [Shard(0), Shard(1)] and not a.numpy()[:, 2].any()
    assert_same(x, values)
    assert_same(x * a + snp.ones(8), values * a.numpy() + 1)


@pytest.mark.ranks(2)
def test_shardwises_functions_take_the_arrays(mesh, tmp_path):
    values = sample((40, 8))
    a, x = snp.array(values), sw.shard_tensor(values, mesh, [Shard(0)])
    layer = sw.nn.Linear(8, 3, mesh)
    with sw.comm_log() as log:
        results = [
            (sw.softmax(a), sw.softmax(x)),
            (sw.add_n([a, a]), 2 * x),
            (sw.einsum("ij,j", a, snp.ones(8)), x.sum(1)),
            (sw.layer_norm(a[:, 1:], snp.ones(7)), sw.layer_norm(x[:, 1:])),
            (sw.relu(snp.arange(-1.0, 1)), sw.zeros(2, mesh)),
        ]
        others = [(layer(a), layer(x)), (sw.shard_tensor(a, mesh, [Shard(0)]), x)]
    assert not log.events and all(isinstance(ours, snp.ndarray) for ours, _ in results)
    for ours, theirs in results + others:
        sw.testing.assert_close(ours, theirs)
    sw.save(tmp_path / "run", {"a": a.T})
    assert_same(sw.load(tmp_path / "run", mesh)["a"], values.T)

    x.requires_grad = True
    doubled = snp.asarray(x) * 2
    doubled.T[1:] = 0
    doubled.sum().backward()
    assert_same(x.grad, np.eye(1, 8).repeat(40, 0) * 2)


@pytest.mark.ranks(2)
def test_what_a_tensor_cannot_hold_is_left_to_numpy():
    class Column:
        __array_ufunc__ = None

        def __radd__(self, other):
            return "the column's own sum"

    a = snp.arange(500.0)[:3]
    assert snp.where(a > 0, "yes", "no").tolist() == ["no", "yes", "yes"]
    assert (a * np.ma.masked_equal([1, -999, 1], -999)).tolist() == [0, None, 2]
    assert str((np.datetime64("2020-01-01") + a.astype(int))[-1]) == "2020-01-03"
    assert a + Column() == "the column's own sum"
