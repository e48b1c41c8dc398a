"""Each CUDA twin against the plain kernel on the host."""

import importlib
import shutil
import subprocess

import numpy as np
import pytest

import shardwise as sw
from shardwise.backend.dtypes import working_dtype
from shardwise.kernels.cuda import launch, norms, rows
from shardwise.kernels.reference import optimizer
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


INSTANCES = {
    "activations": [
        *(f"activate<N, {name}, T>" for name in ("Gelu", "ApproximateGelu", "Silu", "Sigmoid")),
        *(
            f"activate_gradient<N, {name}, T, T>"
            for name in ("Gelu", "ApproximateGelu", "Silu", "Sigmoid", "Relu")
        ),
        *("drop<N, T>", "softmax<N, T>", "softmax_gradient<N, T, Wide<T>>"),
    ],
    "attention": ["weigh<N, Wide<T>>"],
    "loss": ["row_maxima<N, T>", "row_terms<N, T>", "logits_gradient<N, T>"],
    "norms": ["normalize<N, T, T>", "normalize_gradient<N, T, T, Wide<T>>"],
    "optimizer": ["update<N, Sgd, T, T>", "update<N, AdamW, T, Wide<T>>"],
    "random": ["bernoulli<N>"],
    "rows": ["check_ids<N>", "look_up<N, T>", "add_to_rows<N, Wide<T>, T>"],
}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_nvcc_compiles_every_kernel(tmp_path):
    files = sorted(launch.SOURCES.glob("*.cu"))
    source = "\n".join(path.read_text() for path in [launch.SOURCES / "common.cuh", *files])
    names = [name for path in files for name in INSTANCES[path.stem]]
    assert source.count("__global__") == len({name.partition("<")[0] for name in names})
    uses = "".join(f"*out++ = (void*){name};\n" for name in names)
    source += f"template <int N, class T> void use(void** out) {{\n{uses}}}\n"
    for lanes, c_type in zip((4, 4, 1, 4), launch.C_TYPES.values(), strict=True):
        source += f"template void use<{lanes}, {c_type}>(void**);\n"
    (tmp_path / "all.cu").write_text(source)
    command = ["nvcc", *launch.OPTIONS, "-arch=sm_80", "-Werror=all-warnings", "-ptx", "all.cu"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert (tmp_path / "all.ptx").read_text().count(".entry") > 3 * len(names)
