"""Each CUDA twin against the plain kernel on the host."""

import importlib

import numpy as np
import pytest

import shardwise as sw
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.cuda import launch, norms, rows
from shardwise.kernels.reference import attention, optimizer
from shardwise.kernels.reference.rows import add_to_rows
from tests import strict_cupy
from tests.support import assert_same, sample

# One element; a width that forbids wide loads; wide loads, in several warps and more than one round.
SHAPES = [(1, 1), (2, 3, 71), (3, 1100)]
TOLERANCES = {"float16": 3e-3, "bfloat16": 2e-2, "float32": 2e-5, "float64": 1e-12}


@pytest.fixture(autouse=True)
def few_blocks(monkeypatch):
    """So that small inputs make each kernel loop."""
    monkeypatch.setattr(launch, "MAX_BLOCKS", 2)
    monkeypatch.setattr(norms, "GRADIENT_BLOCKS", 2)


@pytest.fixture
def compare(cupy):
    def moved(x):
        return tuple(map(moved, x)) if type(x) is tuple else cupy.asarray(x) if type(x) is np.ndarray else x

    def compare(path, *arguments, changes=(), consumes=(), **options):
        family, name = path.split(".")
        plain = getattr(importlib.import_module(f"shardwise.kernels.reference.{family}"), name).__wrapped__
        twin = getattr(importlib.import_module(f"shardwise.kernels.cuda.{family}"), name)
        on_host = [x.copy() if isinstance(x, np.ndarray) else x for x in arguments]
        on_device = [moved(x) for x in arguments]
        with np.errstate(all="ignore"):
            expected = plain(*on_host, **options)
        actual = twin(*on_device, **options)
        assert actual is not NotImplemented
        for ours, theirs in zip(*(x if type(x) is tuple else (x,) for x in (actual, expected)), strict=True):
            assert_close(ours, theirs)
        for at, given in enumerate(arguments):
            if at in changes:
                assert_close(on_device[at], on_host[at])
            elif isinstance(given, np.ndarray) and at not in consumes:
                assert on_device[at].get().tobytes() == given.tobytes()
        return actual

    return compare


def assert_close(actual, expected):
    if expected is None:
        assert actual is None
        return
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    tolerance = TOLERANCES.get(expected.real.dtype.name, 0)
    np.testing.assert_allclose(actual.get().astype(complex), expected.astype(complex), tolerance, tolerance)


@pytest.mark.parametrize(
    ("name", "options"),
    [("gelu", {"approximate": False}), ("gelu", {"approximate": True}), ("silu", {}), ("sigmoid", {})],
)
def test_activations(compare, dtype, name, options):
    x, g = sample((3, 1100), dtype), sample((3, 1100), dtype, seed=1)
    x[0, :8] = [0, -9, 9, -200, 200, -6e4, 6e4, np.nan]
    compare(f"activations.{name}", x, **options)
    compare(f"activations.{name}_gradient", x, g, **options)


def test_relu_gradient(compare, dtype):
    compare("activations.relu_gradient", sample(71, dtype), sample(71, dtype, seed=1))


def test_dropout(compare, dtype):
    compare("activations.drop", sample((3, 1100), dtype), sample((3, 1100), bool), 1.25)


@pytest.mark.parametrize("threshold", [0, 2**61, 2**63])
def test_the_dropout_mask(compare, threshold):
    steps, bases, key = (np.random.default_rng(n).integers(0, 2**64, n, np.uint64) for n in (700, 3, 2))
    compare("random.bernoulli", steps, bases, key, np.uint64(threshold), np.dtype(bool))


@pytest.mark.parametrize("kind", ["?", "i1", "u2", "i8", "f2", "f8", "c8"])
@pytest.mark.parametrize("adds", [False, True])
def test_repeated_indices_act_in_numpys_order(compare, kind, adds):
    places = tuple(np.random.default_rng(1).integers(0, 3, (2, 20)))
    target, values = sample((3, 4, 2), kind), sample((20, 2), kind, seed=1)
    if target.dtype.kind == "i":
        values -= 100
    compare("gather.scatter", target, places, values, changes=(0,), adds=adds)


@pytest.mark.parametrize("version", ["13.6.0", "14.0.0"])
def test_ufuncs_keep_numpys_dtypes(pretend, mesh, version):
    pretend(version=version)
    for kind, function in [
        ("f2", lambda x: x * 1e5),
        ("f4", lambda x: x + np.float64(1e-10)),
        ("u1", lambda x: x + np.int64(255)),
        ("u1", lambda x: divmod(x, np.int16(7))[1]),
        ("u1", lambda x: (x > -1) + True),
        ("c8", lambda x: np.logical_xor(x - 2, 1j)),
    ]:
        x = np.arange(1, 4, dtype=kind)
        with np.errstate(over="ignore"):
            assert_same(function(sw.shard_tensor(x, mesh, device="cuda")), function(x), 1e-14)


@pytest.mark.filterwarnings("ignore::numpy.exceptions.ComplexWarning")
def test_complex_numbers_become_real_on_cupy_13(pretend, mesh):
    pretend(version="13.6.0")
    z = sample(5, np.complex64)
    for kind in ("f4", "f8", "i4", "?"):
        assert_same(sw.shard_tensor(z, mesh, device="cuda").astype(kind), z.astype(kind))
        x = sw.zeros(5, mesh, dtype=kind, device="cuda")
        x[:] = sw.shard_tensor(z, mesh, device="cuda")
        x[[1, 0]] = sw.shard_tensor(z[1::-1], mesh, device="cuda")
        assert_same(x, z.astype(kind))


def test_clip(dtype, mesh):
    small = np.arange(0, 250, 50, np.uint8)
    for x, low, high in [
        (small, 0, 256),
        (small, -1, 100),
        (small, 60.5, None),
        (sample(5, dtype), None, dtype.type(0.5)),
        (sample(5, dtype), sample(5, dtype, seed=1), None),
        (sample(5, np.complex64), 0, 1 + 1j),
    ]:
        assert_same(np.clip(sw.shard_tensor(x, mesh, device="cuda"), low, high), np.clip(x, low, high))


@pytest.mark.parametrize("kind", ["i4", "u1", "f4", "f8", "c16"])
def test_weighted_counts(compare, kind):
    ids, weights = np.random.default_rng(0).integers(0, 4, 700) * 2, sample(700, kind)
    values = np.append([np.nan, -1, 7, 6], ids[4:])
    compare("counting.histogram", values, np.array([0, 1, 1.5, 6]), None, weights)
    compare("counting.histogram", ids, 3, (1, 6), weights)
    if kind != "c16":
        compare("counting.bincount", ids, weights, 9)


def test_no_floats_are_added_atomically(pretend, monkeypatch, mesh):
    def compute(path, model, arguments, options):
        if path.endswith((".at", "bincount")) or (path == "cupy.histogram" and "weights" in options):
            assert all(x.dtype.kind in "iu" for x in (*arguments, *options.values()) if type(x) is np.ndarray)
        return model(*arguments, **options)

    pretend()
    monkeypatch.setattr(strict_cupy.arrays, "compute", compute)
    ids, weights = (sw.shard_tensor(x, mesh, device="cuda") for x in (np.array([1, 0, 1]), np.ones(3)))
    assert_same(np.bincount(ids, weights), np.array([1.0, 2.0]))
    assert_same(np.histogram(ids, 2, weights=weights)[0], np.array([1.0, 2.0]))
    for kind, values in [("c8", "c8"), ("f4", "f8")]:
        table, terms = (x.local for x in (weights.astype(kind)[:, None] * 1, weights.astype(values)[:, None]))
        assert add_to_rows(table, ids.local, terms, first=0, skip=None).get().tolist() == [[2], [3], [1]]


def test_attention_in_bands(cupy, dtype, monkeypatch):
    monkeypatch.setattr(attention, "BAND_QUERIES", 4)
    q, k, v, g = (sample((2, heads, 10, 4), dtype, seed) for seed, heads in enumerate((4, 2, 2, 4)))
    on_device = [cupy.asarray(x) for x in (q, k, v, g)]
    options = {"scale": 0.5, "diagonal": 0}
    assert_close(
        attention.attend(*on_device[:3], None, None, **options),
        attention.attend(q, k, v, None, None, **options),
    )
    expected = attention.attend_gradient(q, k, v, None, None, g, **options)
    for pair in zip(
        attention.attend_gradient(*on_device[:3], None, None, on_device[3], **options), expected, strict=True
    ):
        assert_close(*pair)


def test_where_keeps_the_dtype(dtype, mesh):
    x = sample(5, dtype)
    on_device = sw.shard_tensor(x, mesh, device="cuda")
    assert_same(np.where(on_device > 0, on_device, -on_device), abs(x))


def test_narrowing_rounds_to_nearest_even(cupy, dtype):
    """Every 16-bit value, times a float32 gradient of 1 + 2**-8, which makes ties."""
    if dtype.itemsize > 2:
        pytest.skip("wider floats are not converted")
    from shardwise.kernels.cuda.activations import relu_gradient

    every = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    with np.errstate(all="ignore"):
        wide = every[~(abs(every) < 1e-37)] * np.float32(1 + 2**-8)
        rounded = relu_gradient(cupy.asarray(np.ones(wide.shape, dtype)), cupy.asarray(wide))
        np.testing.assert_array_equal(rounded.get().astype(np.float32), wide.astype(dtype).astype(np.float32))


def test_a_misaligned_or_strided_view_gives_the_same(cupy):
    from shardwise.kernels.reference.activations import silu

    x = sample(65, np.float32)
    for view in (np.s_[1:], np.s_[:-1:2], np.s_[::-1]):
        assert_close(silu(cupy.asarray(x)[view]), silu(x[view]))


@pytest.mark.parametrize("name", ["softmax", "log_softmax"])
def test_softmax(compare, dtype, name):
    for shape in SHAPES:
        x = (sample(shape) * 3 + 100).astype(dtype)
        if x.ndim == 3:
            x[0, 0, 40], x[0, 1, 70], x[1, 0] = -np.inf, np.nan, -np.inf
        out = compare(f"activations.{name}", x, axis=x.ndim - 1).get()
        compare(
            f"activations.{name}_gradient", out, (sample(shape, seed=1) / 8).astype(dtype), axis=x.ndim - 1
        )


@pytest.mark.parametrize("diagonal", [None, 0, -2, 33])
@pytest.mark.parametrize("keys", [5, 140])
def test_attention_weights(compare, keys, diagonal):
    scores = sample((2, 1, 4, keys), np.float32)
    scores[1, 0, 0, -1] = np.nan if diagonal == 0 else 50
    scores[1, 0, 3] = -np.inf
    compare("attention.weigh", scores, None, consumes=(0,), scale=0.5, diagonal=diagonal)


@pytest.mark.parametrize("centered", [True, False])
def test_norms(compare, dtype, centered):
    for shape, axis, learned in zip(SHAPES, (1, 1, 1), (True, False, True), strict=True):
        x, g = (sample(shape) + 5).astype(dtype), sample(shape, dtype, seed=1)
        weight, bias = (sample(shape[axis:], dtype, seed) if learned else None for seed in (2, 3))
        options = {"axis": axis, "eps": 0.01, "centered": centered, "dtype": dtype}
        _, mean, rstd = compare("norms.normalize", x, weight, bias if centered else None, **options)
        compare(
            "norms.normalize_gradient", x, g, weight, mean.get() if centered else None, rstd.get(), axis=axis
        )


@pytest.mark.parametrize("centered", [True, False])
def test_norms_of_rows_whose_squares_leave_float32(compare, centered):
    x = (np.array([1, -1.5, 1.5, 1.25]) * np.array([[1e19], [2e38], [1e-23], [1]])).astype(np.float32)
    options = {"axis": 1, "eps": 0.0, "centered": centered, "dtype": x.dtype}
    out, mean, rstd = compare("norms.normalize", x, None, None, **options)
    np.testing.assert_allclose(out.get()[[0, 2]], out.get()[[3, 3]], rtol=1e-5)
    g = sample(x.shape, np.float32)
    compare("norms.normalize_gradient", x, g, None, mean.get() if centered else None, rstd.get(), axis=1)


def test_cross_entropy(compare, dtype):
    for shape in SHAPES:
        logits = (sample(shape) * 4).astype(dtype)
        labels = np.resize(np.array([10, -100, 9 + shape[-1], 9, 10 + shape[-1]], np.int32), shape[:-1])
        g = sample((*labels.shape, 2), working_dtype(dtype))
        g[labels == -100], logits[labels == -100] = 0, np.nan
        peak = compare("loss.row_maxima", logits).get()
        compare("loss.row_terms", logits, labels, peak, first=10)
        compare("loss.logits_gradient", logits, labels, peak, g, first=10)


@pytest.mark.parametrize("width", [3, 1100])
def test_rows(compare, dtype, width, monkeypatch):
    monkeypatch.setattr(rows, "IDS_PER_LAUNCH", 40)
    ids = np.random.default_rng(0).integers(0, 30, (2, 25))
    compare("rows.look_up", sample((20, width), dtype), ids, first=4, skip=ids[0, 1].item())
    table, values = sample((20, width), working_dtype(dtype)), sample((2, 25, width), dtype, seed=1)
    compare("rows.add_to_rows", table, ids, values, changes=(0,), first=4, skip=ids[0, 1].item())


@pytest.mark.parametrize(("rule", "states"), [(optimizer.sgd, 0), (optimizer.sgd, 1), (optimizer.adamw, 2)])
def test_optimizers(cupy, dtype, rule, states):
    from shardwise.kernels.cuda.optimizer import update

    wide = working_dtype(dtype)
    numbers = np.array([0.9, 0.1, 0.2, 0.3, 1.5, 0.01][: 6 if rule is optimizer.adamw else 5], wide)
    param, grad, state = (
        sample(2200, dtype),
        sample(2200, dtype, 1),
        [abs(sample(2200, wide, 2 + n)) for n in range(states)],
    )
    remainder = None if dtype == wide else sample(2200, wide, 5) / 1000
    host = [param, grad, numbers, remainder, *state]
    device = [None if x is None else cupy.asarray(x) for x in host]
    assert update(*device, rule=rule) is None
    optimizer.update.__wrapped__(*host, rule=rule)
    for at in (0, 1, *range(4, len(host))):
        assert_close(device[at], host[at])
    if remainder is not None:
        assert_close(device[0].astype(wide) + device[3], param.astype(wide) + remainder)


def stored_as(x, order):
    """The same values, with the axes in another order in memory."""
    return x.transpose(order).copy().transpose(*np.argsort(order).tolist())


PRODUCTS = {
    "matrices": ((5, 3), (3, 4), lambda x: x),
    "transposed": ((5, 3), (3, 4), lambda x: stored_as(x, (1, 0))),
    "rows apart": ((5, 6), (3, 4), lambda x: x[:, :3]),
    "reversed": ((5, 3), (3, 4), lambda x: x[::-1, ::-1]),
    "a row and a column": ((1, 3), (3, 1), lambda x: x),
    "outer": ((5, 1), (1, 4), lambda x: stored_as(x, (1, 0))),
    "vectors": ((3,), (3,), lambda x: x),
    "vector first": ((3,), (2, 3, 4), lambda x: x),
    "vector last": ((2, 5, 3), (3,), lambda x: x),
    "batches": ((2, 3, 5, 3), (2, 3, 3, 4), lambda x: stored_as(x, (0, 1, 3, 2))),
    "heads inside": ((2, 3, 5, 3), (2, 3, 3, 4), lambda x: stored_as(x, (0, 2, 1, 3))),
    "one matrix for all": ((5, 3), (2, 3, 3, 4), lambda x: x),
    "broadcast batches": ((2, 1, 5, 3), (1, 3, 3, 4), lambda x: x),
}


@pytest.mark.parametrize("case", PRODUCTS)
def test_products(cupy, dtype, case):
    from shardwise.kernels.cuda.products import product

    *shapes, view = PRODUCTS[case]
    x, y = (sample(shape, dtype, seed) for seed, shape in enumerate(shapes))
    for result in {dtype, working_dtype(dtype)}:
        expected = np.asarray(view(x).astype(float) @ view(y).astype(float)).astype(result)
        assert_close(product(view(cupy.asarray(x)), view(cupy.asarray(y)), dtype=result), expected)


def test_products_of_unlike_dtypes(compare):
    for x, y, result in [("f2", "f4", "f4"), ("i1", "f2", "f2"), ("f4", "f8", "f8"), ("f4", "f4", "f2")]:
        compare("products.product", sample((5, 3), x), sample((3, 4), y), dtype=np.dtype(result))


def test_the_weight_gradient_adds_in_place(compare, dtype):
    for stored in {dtype, working_dtype(dtype)}:
        compare(
            "products.add_product",
            sample((3, 4), stored),
            sample((9, 3), dtype),
            sample((9, 4), dtype),
            changes=(0,),
        )


def test_16_bit_products_add_up_in_float32(cupy, dtype):
    ones = sw.ones((2, 4096), sw.init_mesh(), dtype=dtype, device="cuda")
    assert (ones @ ones.T).numpy().tolist() == [[4096] * 2] * 2


def test_the_fused_weight_gradient_is_one_gemm(pretend):
    gpu, mesh = pretend(), sw.init_mesh()
    x, dout = (sw.ones((2, 5, width), mesh, dtype=sw.bfloat16, device="cuda") for width in (3, 4))
    total = sw.ones((3, 4), mesh, dtype=np.float32, device="cuda")
    total, _ = sw.fused_linear_param_grad_add(x, dout, total, multi_precision=True, has_bias=False)
    assert gpu.calls == {"gemmEx": 1}
    assert total.numpy().tolist() == [[11] * 4] * 3


def test_tf32_only_on_request(pretend, monkeypatch):
    pretend()
    x = sw.full((64, 64), 1 + 2**-15, sw.init_mesh(), dtype=np.float32, device="cuda")
    monkeypatch.delenv("CUPY_TF32", raising=False)
    assert (x @ x).numpy().min() > 64
    monkeypatch.setenv("CUPY_TF32", "1")
    assert (x @ x).numpy().max() == 64
