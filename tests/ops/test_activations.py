import numpy as np
import pytest
from scipy import special

import shardwise as sw
from shardwise import Shard
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes


def normalized(x, axes=-1, centered=True, eps=1e-5):
    x = x - x.mean(axes, keepdims=True) if centered else x
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + eps)


def tanh_gelu(x):
    return 0.5 * x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)))


CASES = {
    "gelu": (sw.gelu, lambda x: x * special.ndtr(x)),
    "tanh gelu": (lambda x: sw.gelu(x, approximate=True), tanh_gelu),
    "silu": (sw.silu, lambda x: x * special.expit(x)),
    "sigmoid": (sw.sigmoid, special.expit),
    "relu": (sw.relu, lambda x: np.maximum(x, 0)),
    "softmax": (sw.softmax, lambda x: special.softmax(x, -1)),
    "softmax of all": (lambda x: sw.softmax(x, None), special.softmax),
    "log_softmax": (lambda x: sw.log_softmax(x, axis=0), lambda x: special.log_softmax(x, 0)),
    "logsumexp": (lambda x: sw.logsumexp(x, 0), lambda x: special.logsumexp(x, 0)),
    "layer_norm": (sw.layer_norm, normalized),
    "layer_norm of all": (lambda x: sw.layer_norm(x, axis=0), lambda x: normalized(x, None)),
    "rms_norm": (lambda x: sw.rms_norm(x, eps=1e-5), lambda x: normalized(x, centered=False)),
}


def numeric_gradient(function, x, g):
    steps = 1e-6 * np.eye(x.size).reshape(x.size, *x.shape)
    return np.reshape([((function(x + s) - function(x - s)) * g).sum() / 2e-6 for s in steps], x.shape)


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_in_every_layout(name):
    function, reference = CASES[name]
    array = sample((2, 5))
    g = sample(reference(array).shape, seed=1)
    expected = numeric_gradient(reference, array, g)
    for layout in all_layouts(world_meshes()[-1], 2):
        x = distribute(array, layout, requires_grad=True)
        out = function(x)
        out.backward(g)
        assert_same(out, reference(array))
        assert_same(x.grad, expected, 1e-7)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("dtype", [np.float16, sw.bfloat16, np.float32])
def test_narrow_floats_keep_their_dtype(name, dtype):
    function, reference = CASES[name]
    array = (sample((4, 5)) * 100).astype(dtype)
    for axis in range(2):
        x = sw.shard_tensor(array, sw.init_mesh(), [Shard(axis)], requires_grad=True)
        out = function(x)
        out.sum().backward()
        assert_same(out, np.asarray(reference(array.astype(float))).astype(dtype))
        assert x.grad.dtype == dtype


@pytest.mark.ranks(2, 4)
@pytest.mark.parametrize(
    ("function", "reductions"),
    [(sw.softmax, 2), (sw.log_softmax, 2), (sw.logsumexp, 2), (sw.layer_norm, 2), (sw.rms_norm, 1)],
)
def test_a_sharded_axis_costs_only_small_reductions(function, reductions):
    x = sw.shard_tensor(sample((3, 400)), sw.init_mesh(), [Shard(1)], requires_grad=True)
    with sw.comm_log() as forward:
        out = function(x)
    with sw.comm_log() as backward:
        (out * out).sum().backward()
    assert forward.counts == {"all_reduce": reductions}
    assert set(backward.counts) <= {"all_reduce"}
    assert forward.bytes_received + backward.bytes_received < 400


@pytest.mark.ranks(1, 4)
def test_infinite_and_missing_entries():
    array = np.array([[-np.inf, 0, 1], [-np.inf] * 3, [np.inf, 0, 1], [np.nan, 0, 1], [1e300, -1e300, 0]])
    x = sw.shard_tensor(array, sw.init_mesh(), [Shard(1)])
    with np.errstate(all="ignore"):
        assert_same(sw.logsumexp(x, 1), np.logaddexp.reduce(array, axis=1))
        assert_same(sw.softmax(x), special.softmax(array, 1))
    empty = sw.zeros((2, 0), sw.init_mesh(), [Shard(1)], dtype=float)
    assert_same(sw.logsumexp(empty, 1, keepdims=True), np.full((2, 1), -np.inf))
    assert_same(sw.softmax(empty), np.zeros((2, 0)))


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("centered", [True, False])
def test_norm_parameters_have_gradients(centered):
    mesh, arrays = sw.init_mesh(), [sample((2, 2, 5)), sample(5, seed=1), sample(5, seed=2)][: 2 + centered]
    g = sample((2, 2, 5), seed=3)

    def reference(x, weight, bias=0):
        return normalized(x, centered=centered) * weight + bias

    expected = [
        numeric_gradient(lambda a, i=i: reference(*arrays[:i], a, *arrays[i + 1 :]), array, g)
        for i, array in enumerate(arrays)
    ]
    for layout in all_layouts(mesh, 3):
        for beside in all_layouts(mesh, 1):
            tensors = [distribute(a, beside if a.ndim == 1 else layout, requires_grad=True) for a in arrays]
            out = (sw.layer_norm if centered else sw.rms_norm)(*tensors, eps=1e-5)
            out.backward(g)
            assert_same(out, reference(*arrays))
            for tensor, gradient in zip(tensors, expected, strict=True):
                assert_same(tensor.grad, gradient, 1e-7)


@pytest.mark.ranks(1, 2)
def test_layer_norm_is_stable_with_a_large_mean():
    array = (sample((3, 64)) + 1e4).astype(np.float32)
    x = sw.shard_tensor(array, sw.init_mesh(), [Shard(1)])
    assert_same(sw.layer_norm(x), normalized(array.astype(float)).astype(np.float32), 2e-3)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("norm", [sw.layer_norm, sw.rms_norm])
@pytest.mark.parametrize(("size", "eps"), [(1e19, 1e-5), (3e38, 1e-5), (1e-25, 0)])
@pytest.mark.parametrize("axis", [0, 1])
def test_norms_of_rows_whose_squares_do_not_fit_float32(mesh, norm, size, eps, axis):
    array, g = (np.tanh(sample((2, 19)) + 1) * size).astype(np.float32), sample((2, 19), np.float32, seed=1)
    x, wide = (sw.shard_tensor(array.astype(kind), mesh, [Shard(axis)], requires_grad=True) for kind in "fd")
    out = norm(x, eps=eps)
    assert_same(out, normalized(array.astype(float), centered=norm is sw.layer_norm, eps=eps).astype("f"))
    out.backward(g)
    norm(wide, eps=eps).backward(g.astype(float))
    assert_same(x.grad.astype(float) * size, wide.grad.numpy() * size, 2e-5)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sw.softmax(x, axis=2), "out of bounds"),
        (lambda x: sw.softmax(x * 1j), "real numbers"),
        (lambda x: sw.relu(np.ones(3)), "shard_tensor"),
        (lambda x: sw.gelu(x, approximate="none"), "True"),
        (lambda x: sw.layer_norm(x, np.ones(2)), r"shape \(3,\)"),
        (lambda x: sw.layer_norm(x, np.ones(3, int)), "floats"),
        (lambda x: sw.rms_norm(x, eps=-1), "eps"),
        (lambda x: sw.dropout(x, 1.5), "between 0 and 1"),
        (lambda x: sw.dropout(x, 0.5, rng=np.random.default_rng()), "sw.random.default_rng"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        call(sw.ones((2, 3), sw.init_mesh()))


@pytest.mark.ranks(1, 3, 4)
def test_dropout_drops_the_same_elements_in_every_layout():
    array = sample((6, 10))
    alone = sw.shard_tensor(array, sw.ProcessMesh([0]), None)
    expected = sw.dropout(alone, 0.25, rng=sw.random.default_rng(7)).numpy(everywhere=True)
    kept = expected != 0
    assert 35 < kept.sum() < 55
    for layout in all_layouts(world_meshes()[-1], 2):
        x = distribute(array, layout, requires_grad=True)
        out = sw.dropout(x, 0.25, rng=sw.random.default_rng(7))
        out.sum().backward()
        assert_same(out, array * kept / 0.75)
        assert_same(x.grad, kept / 0.75)


def test_dropout_of_nothing_and_of_everything():
    x, rng = sw.shard_tensor(np.array([1, np.inf]), sw.init_mesh(), None), sw.random.default_rng(0)
    assert_same(sw.dropout(x, 0), [1, np.inf])
    with np.errstate(invalid="ignore"):
        assert_same(sw.dropout(x, 1, rng=rng), [0.0, 0.0])


def test_a_plain_array_mixes_in_beside_a_weight():
    array, weight = sample((1, 3)), sw.ones(3, sw.init_mesh(), dtype=float)
    assert_same(sw.layer_norm(array, weight), normalized(array))
    assert_same(sw.rms_norm(array[0], weight, eps=1e-5), normalized(array[0], centered=False))
