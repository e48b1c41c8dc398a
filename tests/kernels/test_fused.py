"""Each fused CPU kernel against its plain one, which runs in float64 where accuracy is the question."""

import importlib
import itertools

import numpy as np
import pytest

import shardwise as sw
from shardwise.kernels import registry
from shardwise.kernels.reference import activations, attention, casts, loss, norms, optimizer, rows, sums
from tests.support import sample

SPECIAL = np.array(
    [np.nan, -np.nan, np.inf, -np.inf, 0, -0.0, 1e-40, 1e30, -1e30, 3e38, -3e38, 90, -110], "f"
)


@pytest.fixture(autouse=True)
def only_plain_kernels(monkeypatch):
    monkeypatch.setattr(registry, "ACCELERATED_FROM_ELEMENTS", np.inf)
    with np.errstate(all="ignore"):
        yield


def fused(kernel, *blocks, **attrs):
    module = importlib.import_module(kernel.__module__.replace(".reference.", ".cpu."))
    result = getattr(module, kernel.__name__)(*blocks, **attrs)
    assert result is not NotImplemented
    return result


def in_float64(kernel, *blocks, **attrs):
    wide = [b.astype(float) if isinstance(b, np.ndarray) and b.dtype.kind in "fV" else b for b in blocks]
    return kernel(*wide, **attrs)


def ulps(actual, exact, beside=0):
    """The largest error, in float32 steps of the exact value or, where terms cancel, of `beside`."""
    size = np.maximum(np.maximum(abs(exact), beside), 1e-30)
    return (abs(actual - exact) / np.spacing(size.astype("f"))).max()


def assert_agree(kernel, *blocks, tolerance=2e-6, **attrs):
    results = [run(kernel, *blocks, **attrs) for run in (fused, lambda f, *a, **k: f(*a, **k))]
    for actual, expected in zip(*(r if type(r) is tuple else (r,) for r in results), strict=True):
        if expected is None:
            assert actual is None
            continue
        assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
        limit = 2**-7 if actual.dtype.itemsize == 2 else tolerance
        np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol=limit, atol=limit)


ELEMENTWISE = [
    # The kernel, its options, the range of x, and the limits in ulp on its value and on its gradient.
    ("gelu", {"approximate": False}, 12, 7, 4),
    ("gelu", {"approximate": True}, 2, 8, 4),
    ("sigmoid", {}, 80, 4, 6),
    ("silu", {}, 80, 4, 4),
]


@pytest.mark.parametrize(("name", "attrs", "bound", "value_limit", "slope_limit"), ELEMENTWISE)
def test_activations_keep_float32_accuracy(name, attrs, bound, value_limit, slope_limit):
    value, slope = getattr(activations, name), getattr(activations, f"{name}_gradient")
    x = np.concatenate([np.linspace(-bound, bound, 100_001), sample(100_000).clip(-bound, bound)]).astype("f")
    g = np.ones_like(x)
    assert ulps(fused(value, x, **attrs), in_float64(value, x, **attrs)) <= value_limit
    beside = 0 if name == "sigmoid" else 0.5
    assert ulps(fused(slope, x, g, **attrs), in_float64(slope, x, g, **attrs), beside) <= slope_limit
    extremes = np.concatenate([SPECIAL, np.linspace(-30, 30, 1001, dtype="f")])
    assert_agree(value, extremes, **attrs)
    assert_agree(slope, extremes, np.ones_like(extremes), **attrs)


def test_masks():
    x, g = np.tile(SPECIAL, 3), sample(39, "f")
    assert_agree(activations.relu_gradient, x, g)
    assert_agree(activations.drop, x, sample(39, bool), 1.125)


def test_every_length_and_stride_and_nothing_past_the_end():
    for length in range(1, 35):
        x = sample((3, 2 * length), "f")[:, ::2]
        assert_agree(activations.silu, x)
        assert_agree(activations.softmax, x, axis=1)


@pytest.mark.parametrize(("name", "beside"), [("softmax", 0), ("log_softmax", 1)])
def test_softmax(name, beside):
    value, slope = getattr(activations, name), getattr(activations, f"{name}_gradient")
    # On this grid x - peak is exact, so the error is the kernel's own.
    x, g = np.round(sample((3, 50_257), "f") * 4096) / 1024, sample((3, 50_257), "f", seed=1)
    assert ulps(fused(value, x, axis=1), in_float64(value, x, axis=1), beside) <= 3
    assert_agree(slope, value(x, axis=1), g, axis=1, tolerance=1e-5)
    odd = np.stack([SPECIAL, SPECIAL[::-1], np.full(13, -np.inf, "f")], axis=1)
    assert_agree(value, odd, axis=1)


@pytest.mark.parametrize(
    ("centered", "parameters", "dtype"), [(True, 2, "f"), (False, 1, "f"), (True, 0, sw.bfloat16)]
)
def test_norms(centered, parameters, dtype):
    x, g = (sample((2, 9, 3, 25), dtype, seed) for seed in range(2))
    weight, bias = (sample((3, 25), dtype, seed) if seed < parameters else None for seed in range(2))
    attrs = {"axis": 2, "eps": 1e-5, "centered": centered}
    if dtype == "f":
        exact = in_float64(norms.normalize, x, weight, bias, **attrs, dtype=np.dtype(float))[0]
        assert ulps(fused(norms.normalize, x, weight, bias, **attrs, dtype=x.dtype)[0], exact, 1) <= 4
    _, mean, rstd = norms.normalize(x, weight, bias, **attrs, dtype=x.dtype)
    assert_agree(norms.normalize_gradient, x, g, weight, mean, rstd, axis=2)
    x[0, :4, 0, 0], x[1, 0] = SPECIAL[:4], 0
    assert_agree(norms.normalize, x, weight, bias, **attrs, dtype=x.dtype)


@pytest.mark.parametrize("run", [fused, lambda kernel, *blocks, **attrs: kernel(*blocks, **attrs)])
@pytest.mark.parametrize("centered", [True, False])
@pytest.mark.parametrize(("size", "eps"), [(1e19, 1e-5), (3e38, 1e-5), (1e-25, 0.0), (1e-37, 0.0)])
def test_norms_of_rows_whose_squares_do_not_fit_float32(run, centered, size, eps):
    # In the first row, x - mean is twice as large as any x.
    x = (np.stack([np.r_[-1, np.ones(18)], np.tanh(sample(19)), np.linspace(0.5, 1, 19)]) * size).astype("f")
    g, weight = sample(x.shape, "f", seed=1), sample(19, "f", seed=2)
    blocks, attrs = (x, weight, weight if centered else None), {"axis": 1, "eps": eps, "centered": centered}
    out, *statistics = run(norms.normalize, *blocks, **attrs, dtype=x.dtype)
    exact, *exact_statistics = in_float64(norms.normalize, *blocks, **attrs, dtype=np.dtype(float))
    np.testing.assert_allclose(out, exact, atol=1e-5)
    found = run(norms.normalize_gradient, x, g, weight, *statistics, axis=1)
    expected = in_float64(norms.normalize_gradient, x, g, weight, *exact_statistics, axis=1)
    for actual, wide in zip(found, expected, strict=True):
        np.testing.assert_allclose(actual, wide, atol=1e-5 * abs(wide).max())


@pytest.mark.parametrize("dtype", ["f", sw.bfloat16])
@pytest.mark.parametrize("size", [1e-25, 1, 1e30])
def test_the_sum_of_squares_neither_overflows_nor_vanishes(dtype, size):
    x = (sample(37) * size).astype(dtype)
    found = fused(optimizer.sum_of_squares, x), optimizer.sum_of_squares(x)
    np.testing.assert_allclose(found, (x.astype(float) ** 2).sum(), rtol=1e-14)


@pytest.mark.parametrize("dtype", ["f", sw.bfloat16])
def test_cross_entropy(dtype):
    logits, labels = sample((2, 4, 37), dtype), np.array([[10, 46, 9, 47], [-100, 26, 42, 11]], np.int16)
    assert_agree(loss.row_maxima, logits)
    peak, g = loss.row_maxima(logits), sample((2, 4, 2), "f")
    logits[1, 0, 5], logits[0, 0, :3], logits[1, 3, 0] = np.nan, -np.inf, np.nan
    g[1, 0] = g[1, 1, 0] = 0
    assert_agree(loss.row_terms, logits, labels, peak, first=10)
    assert_agree(loss.logits_gradient, logits, labels, peak, g, first=10)


@pytest.mark.parametrize("skip", [None, 4])
def test_rows(skip):
    table, ids, values = sample((5, 19), "f"), sample((4, 6), np.uint8), sample((4, 6, 19), "f")
    assert_agree(rows.look_up, table, ids, first=3, skip=skip, tolerance=0)
    found = fused(rows.add_to_rows, table.copy(), ids, values, first=3, skip=skip)
    np.testing.assert_array_equal(found, rows.add_to_rows(table, ids, values, first=3, skip=skip))


@pytest.mark.parametrize("dtype", [float, sw.bfloat16])
def test_sum_of_many(dtype):
    terms = [sample((3, 7), dtype, seed) for seed in range(3)] + [np.broadcast_to(np.ones(7, dtype), (3, 7))]
    assert fused(sums.sum_arrays, *terms).tobytes() == sums.sum_arrays(*terms).tobytes()
    assert terms[0].flags.writeable


def test_bfloat16_conversion_is_exact():
    halves = np.arange(2**16, dtype=np.uint16).view(sw.bfloat16)
    np.testing.assert_array_equal(fused(casts.convert, halves, np.dtype("f")), halves.astype("f"))
    near_ties = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | np.uint32(
        [1, 0x7FFF, 0x8000, 0x8001, 0xFFFF]
    )
    singles = near_ties.view("f")
    rounded = fused(casts.convert, singles, sw.bfloat16)
    np.testing.assert_array_equal(rounded.astype("f"), singles.astype(sw.bfloat16).astype("f"))


def attention_operands(batch, heads, kv_heads, queries, keys, dtype="f"):
    shapes = [(queries, heads, 8), (keys, kv_heads, 8), (keys, kv_heads, 5), (queries, heads, 5)]
    return [sample((batch, *shape), dtype, seed).swapaxes(1, 2) for seed, shape in enumerate(shapes)]


def assert_attention_agrees(q, k, v, g, mask=None, keep=None, diagonal=None):
    attrs = {"scale": 0.4, "diagonal": diagonal, "tolerance": 2e-5}
    assert_agree(attention.attend, q, k, v, mask, keep, **attrs)
    assert_agree(attention.attend_gradient, q, k, v, mask, keep, g, **attrs)


@pytest.mark.parametrize(
    "sizes", [(5, 2, 2, 70, 70), (2, 10, 5, 150, 131), (1, 3, 1, 300, 33), (3, 2, 2, 7, 48)]
)
def test_attention(sizes):
    for diagonal, dtype in itertools.product((None, sizes[4] - sizes[3], 5, -100), ("f", sw.bfloat16)):
        assert_attention_agrees(*attention_operands(*sizes, dtype), diagonal=diagonal)


@pytest.mark.parametrize("shape", [(1, 1, 1, 1), (2, 1, 1, 131), (1, 10, 150, 1), (2, 10, 150, 131)])
def test_masked_attention(shape):
    operands, allowed = attention_operands(2, 10, 5, 150, 131), sample(shape, bool)
    assert_attention_agrees(*operands, mask=allowed, diagonal=3)
    added, keep = np.where(allowed, sample(shape), -np.inf), sample((2, 10, 150, 131), bool, seed=1)
    assert_attention_agrees(*operands, mask=added, keep=keep)


def test_a_nan_query_spoils_only_its_own_result():
    q, k, v, _ = attention_operands(1, 2, 2, 70, 70)
    q[0, 1, 3, 0] = np.nan
    assert_agree(attention.attend, q, k, v, None, None, scale=0.4, diagonal=0)


def test_many_rows_add_up_as_few_do():
    ids, values = sample(700, int), sample((700, 48))
    expected = np.zeros((10, 48))
    np.add.at(expected, ids, values)
    found = rows.add_to_rows(np.zeros((5, 48)), ids, values, first=3, skip=None)
    np.testing.assert_allclose(found, expected[3:8])
