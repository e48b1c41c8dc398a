"""Inside a loop, each ufunc gives what NumPy gives, also at the corners of its dtype."""

import numpy as np
import pytest
from scipy import special

import shardwise as sw
from shardwise.graph.codegen import arithmetic, native
from shardwise.graph.passes import fusion
from tests.support import sample, slow

DTYPES = ["float64", "float32", "int32", "bool", *map(slow, ["int8", "uint8", "int16", "int64", "uint64"])]


@pytest.fixture(autouse=True)
def _fuse_everything(monkeypatch):
    monkeypatch.setattr(fusion, "FUSED_FROM_ELEMENTS", 1)


def corners(dtype):
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, limits.tiny, 0.3, 0.5, 1, 2.5, 7, 90, 3e9, limits.max, np.inf]
        return np.array([*sizes, *-np.array(sizes), np.nan], dtype)
    low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
    return np.array([n for n in (low, low + 1, -7, -1, 0, 1, 2, 7, 31, 64, high) if n >= low], dtype)


def in_a_loop(function, *arrays, device="cpu"):
    """The function's results. Each is an operand of `where`, so that it has company."""
    keep = sw.shard_tensor(np.ones(arrays[0].shape, bool), sw.init_mesh(), [sw.Shard(0)], device=device)
    step = sw.compile(lambda *given: [np.where(keep, y, y) for y in function(*given)])
    results = step(*(sw.shard_tensor(array, keep.mesh, keep.placements, device=device) for array in arrays))
    assert {node.name for node in step.program.nodes} == {"loop"}
    return [result.numpy() for result in results]


def assert_alike(found, expected, name, ulps=0):
    assert found.dtype == expected.dtype, name
    if not ulps:
        np.testing.assert_array_equal(found, expected, name)
    else:
        limits = np.finfo(expected.dtype)
        np.testing.assert_allclose(found, expected, ulps * limits.eps, limits.tiny, err_msg=name)
    # NumPy itself gives either zero as the larger of the two.
    if expected.dtype.kind == "f" and "max" not in name and "min" not in name:
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(found[numbers]), np.signbit(expected[numbers]), name)


def check_ufuncs(dtype, device="cpu", homes=(special, np)):
    x, y = (grid.ravel() for grid in np.meshgrid(corners(dtype), corners(dtype)))
    known = {name: f for home in homes for name, f in vars(home).items() if isinstance(f, np.ufunc)}
    missing = set(arithmetic.LIBRARY.values()) - native.vector_functions() if device == "cpu" else ()
    ufuncs = {
        name: ufunc
        for name, ufunc in known.items()
        if arithmetic.ufunc(name, x.dtype) and arithmetic.LIBRARY.get(name) not in missing
    }

    def everything(x, y):
        return [ufunc(*(x, y)[: ufunc.nin]) for ufunc in ufuncs.values()]

    with np.errstate(all="ignore"):
        results = zip(ufuncs, in_a_loop(everything, x, y, device=device), everything(x, y), strict=True)
    for name, found, expected in results:
        assert_alike(found, expected, name, 8 * (name in arithmetic.LIBRARY))


@pytest.mark.parametrize("dtype", DTYPES)
def test_ufuncs(dtype):
    check_ufuncs(dtype)


@pytest.mark.skipif("pow" not in native.vector_functions(), reason="the C library has no SIMD pow")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_powers_of_a_number(dtype):
    x = np.concatenate([corners(dtype), sample(200, dtype)])
    for power in (*np.arange(-4.5, 5, 0.5).tolist(), 1 / 3, np.inf, np.nan):
        with np.errstate(all="ignore"):
            (found,) = in_a_loop(lambda x, power=power: [x**power], x)
            assert_alike(found, x**power, f"x ** {power}", 4)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_remainders_keep_numpys_bits_beside_whole_quotients(dtype):
    rng = np.random.default_rng(0)
    y = (rng.standard_normal(30_000) * 10.0 ** rng.integers(-6, 6, 30_000)).astype(dtype)
    # In order of size, since one quotient that is too large sends its whole vector to the C library.
    times = np.logspace(-1, np.finfo(dtype).precision + 2, len(y)).round() * rng.choice([-1, 1], len(y))
    x = (y * times).astype(dtype)
    x = np.nextafter(x, x * rng.choice([0, 1, 2], len(x)).astype(dtype))

    def divided(x, y):
        return [x % y, x // y, np.fmod(x, y), x % 0.1]

    for at, pair in enumerate(zip(in_a_loop(divided, x, y), divided(x, y), strict=True)):
        assert_alike(*pair, f"result {at}")


@pytest.mark.parametrize("dtype", DTYPES)
def test_casts_and_numbers(dtype):
    def converted(x):
        casts = [x.astype(to) for to in (bool, np.int8, np.int32, np.int64, np.float32, np.float64)]
        return [*casts, x * 0.1, x * np.float32(0.1), x + 3, x * True, x > -1e-50]

    x = corners(dtype)
    with np.errstate(all="ignore"):
        for at, pair in enumerate(zip(in_a_loop(converted, x), converted(x), strict=True)):
            # What becomes of a float that no integer can hold depends on the processor.
            fits = abs(x) < 100 if x.dtype.kind == "f" and pair[1].dtype.kind == "i" else slice(None)
            assert_alike(pair[0][fits], pair[1][fits], f"result {at}")


@pytest.mark.parametrize("name", ["max", "min", "argmax", "argmin", "sum"])
def test_reductions_keep_nan_and_the_first_of_equals(name):
    x = sample((70, 37)).round()
    x[3, 20] = x[3, 30] = x[9, 36] = np.nan
    x[5], x[6, 4], x[7] = -np.inf, np.inf, np.inf
    for array, axis in ((x, 1), (x.T.copy(), 0)):
        step = sw.compile(lambda x, axis=axis: getattr(x * 2, name)(axis))
        found = step(sw.shard_tensor(array, sw.init_mesh(), [sw.Shard(1 - axis)]))
        np.testing.assert_array_equal(found.numpy(), getattr(array * 2, name)(axis))


def test_a_long_float32_sum_is_as_accurate_as_numpy():
    x = np.random.default_rng(0).random(2_000_000, np.float32)
    found = sw.compile(lambda x: (x * x).sum())(sw.shard_tensor(x, sw.init_mesh(), [sw.Shard(0)]))
    assert found.dtype == np.float32
    assert float(found) == pytest.approx((x * x).sum(dtype=np.float64), rel=1.2e-7)
