import itertools
import tracemalloc

import numpy as np
import pytest
from scipy.special import softmax

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.kernels.reference import attention as kernels
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes


def reference(q, k, v, g, *, causal=False, mask=None, scale=None):
    """The result and the gradients of q, k, v and the scores, with every key-value head repeated."""
    group, scale = q.shape[1] // k.shape[1], q.shape[-1] ** -0.5 if scale is None else scale
    keys, values = k.repeat(group, axis=1), v.repeat(group, axis=1)
    scores = q @ keys.mT * scale
    if mask is not None:
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask
    if causal:
        scores = np.where(np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], bool), scores, -np.inf)
    with np.errstate(invalid="ignore"):
        weights = np.nan_to_num(softmax(scores, axis=-1))
    dweights = g @ values.mT
    dscores = weights * (dweights - (weights * dweights).sum(-1, keepdims=True))

    def by_group(x):
        return x.reshape(len(x), k.shape[1], group, *x.shape[2:]).sum(2)

    dq, dk = dscores @ keys * scale, by_group(dscores.mT @ q * scale)
    return weights @ values, dq, dk, by_group(weights.mT @ g), dscores


def operands(heads=4, kv_heads=2, queries=5, keys=5, batch=3):
    shapes = [(heads, queries, 4), (kv_heads, keys, 4), (kv_heads, keys, 3), (heads, queries, 3)]
    return [sample((batch, *shape), seed=seed) for seed, shape in enumerate(shapes)]


def check(arrays, layouts, **options):
    tensors = [distribute(a, layout, requires_grad=True) for a, layout in zip(arrays, layouts, strict=False)]
    out = sw.attention(*tensors, **options)
    out.backward(arrays[3])
    found = [out, *(tensor.grad for tensor in tensors)]
    for actual, expected in zip(found, reference(*arrays, **options), strict=False):
        assert_same(actual, expected)
    return out


def sharded(axis):
    return sw.DistAttr(sw.init_mesh(), [0 if index == axis else -1 for index in range(4)])


@pytest.mark.ranks(2, 4)
def test_any_mix_of_layouts():
    rng = np.random.default_rng(0)
    for mesh in world_meshes():
        layouts = list(all_layouts(mesh, 4))
        for _ in range(15):
            chosen = [layouts[index] for index in rng.integers(len(layouts), size=3)]
            check(operands(6, 3, 3, 5), chosen, causal=True)


@pytest.mark.ranks(2, 3, 4)
@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (8, 1), (3, 3), (2, 1), (10, 5), (12, 2)])
def test_heads_stay_sharded(heads, kv_heads):
    mask = sample((heads, 5, 5), bool)
    for keys in (sharded(1), sharded(None)):
        out = check(operands(heads, kv_heads), [sharded(1), keys, keys], causal=True, mask=mask)
        assert out.placements == (Shard(1),)


@pytest.mark.ranks(2)
def test_only_the_shared_key_value_head_moves():
    q, k, v = (distribute(array, sharded(1)) for array in operands(9, 3)[:3])
    with sw.comm_log() as log:
        sw.attention(q, k, v)
    assert log.bytes_received == [0, (k.nbytes + v.nbytes) // 3][sw.rank()]


@pytest.mark.ranks(2, 3)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_split_of_batch_or_whole_groups_sends_nothing(axis):
    arrays = operands(12, 6)
    q, k, v, g = (distribute(array, sharded(axis), requires_grad=True) for array in arrays)
    with sw.comm_log() as log:
        sw.attention(q, k, v, causal=True).backward(g.detach())
    assert not log.events


@pytest.mark.ranks(1, 3)
def test_causal_lines_up_the_last_query_with_the_last_key():
    for queries, keys in itertools.product((0, 1, 4, 7), (0, 4)):
        layouts = [sharded(2), sharded(None), sharded(None)]
        if keys:
            out = check(operands(queries=queries, keys=keys), layouts, causal=True, scale=0.3)
            assert out.placements == (Shard(2),)
        else:
            q, k, v = map(distribute, operands(queries=queries, keys=0), layouts)
            assert_same(sw.attention(q, k, v, causal=True), np.zeros((3, 4, queries, 3)))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("shape", [(), (5,), (5, 5), (3, 1, 1, 5), (4, 5, 1), (3, 4, 5, 5)])
def test_masks_broadcast(shape):
    for axis, dtype in itertools.product(range(3), (bool, float)):
        check(operands(), [sharded(axis)] * 3, mask=sample(shape, dtype))


@pytest.mark.ranks(2)
def test_an_additive_mask_has_a_gradient():
    arrays, bias = operands(9, 3), sample((9, 5, 5))
    mask = sw.shard_tensor(bias, sw.init_mesh(), [Replicate()], requires_grad=True)
    sw.attention(*(distribute(array, sharded(1)) for array in arrays[:3]), mask=mask).backward(arrays[3])
    assert_same(mask.grad, reference(*arrays, mask=bias)[4].sum(0))


@pytest.mark.parametrize("dtype", [np.float16, sw.bfloat16, np.float32])
def test_dtype_is_kept(dtype):
    arrays = [array.astype(dtype) for array in operands()]
    q, k, v = (distribute(array, sharded(1), requires_grad=True) for array in arrays[:3])
    out = sw.attention(q, k, v, causal=True)
    out.backward(arrays[3])
    expected = reference(*(array.astype(float) for array in arrays), causal=True)
    assert_same(out, expected[0].astype(dtype))
    assert_same(k.grad, expected[2].astype(dtype))


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([(2, 3, 4)] * 3, {}, "each needs the axes"),
        ([(1, 3, 2, 4), (1, 2, 2, 4), (1, 2, 2, 4)], {}, "multiple"),
        ([(1, 2, 2, 4), (1, 2, 2, 4), (1, 2, 3, 4)], {}, "k and v need"),
        ([(1, 2, 2, 4), (1, 2, 2, 3), (1, 2, 2, 4)], {}, "q and k need"),
        ([(1, 2, 2, 4)] * 3, {"mask": np.ones((3, 2), bool)}, "does not broadcast"),
        ([(1, 2, 2, 4)] * 3, {"mask": np.ones((2, 2), int)}, "mask != 0"),
        ([(1, 2, 2, 4)] * 3, {"dropout": 0.5}, "default_rng"),
    ],
)
def test_bad_input_is_named(shapes, options, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.attention(*(sw.ones(shape, sw.init_mesh()) for shape in shapes), **options)


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("band", "kv_heads"), [(256, 3), (2, 3), (2, 1)])
def test_dropout_acts_on_the_weights_as_the_public_function_does(monkeypatch, band, kv_heads):
    monkeypatch.setattr(kernels, "BAND_QUERIES", band)
    arrays = operands(3, kv_heads)

    def by_hand(q, k, v, *, dropout, rng):
        return sw.dropout(sw.softmax(sw.matmul(q, k, trans_y=True) / 2), dropout, rng=rng) @ v

    for axis in range(3):
        results = []
        for function in (sw.attention, by_hand):
            tensors = [distribute(array, sharded(axis), requires_grad=True) for array in arrays[:3]]
            out = function(*tensors, dropout=0.4, rng=sw.random.default_rng(1))
            out.backward(arrays[3])
            results.append([out, *(tensor.grad for tensor in tensors)])
        for actual, expected in zip(*results, strict=True):
            assert_same(actual, expected.numpy())


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("queries", "keys"), [(7, 7), (5, 9), (9, 3)])
def test_bands_of_queries_give_the_same(monkeypatch, queries, keys):
    monkeypatch.setattr(kernels, "BAND_QUERIES", 2)
    masks = [None, sample((queries, keys), bool), sample((3, 1, 1, keys)), sample((4, queries, 1))]
    for axis, causal, mask in itertools.product((1, 2), (True, False), masks):
        check(operands(queries=queries, keys=keys), [sharded(axis)] * 3, causal=causal, mask=mask)


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_memory_is_linear_in_the_sequence(monkeypatch, dropout):
    monkeypatch.setattr(kernels, "BAND_QUERIES", 16)

    def peak(length):
        q = sw.shard_tensor(sample((1, 1, length, 2)), sw.init_mesh(), requires_grad=True)
        sw.release_memory()
        tracemalloc.start()
        sw.attention(q, q, q, dropout=dropout, rng=sw.random.default_rng(0)).sum().backward()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # The first call also loads the compiler. Whole scores would take 8 bytes for each pair, and a mask 1.
    peak(1536)
    assert peak(1536) < 1536**2
