"""Products and attention whose large operands pass around a ring."""

import importlib
import itertools
import tracemalloc

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.errors import UsageError
from shardwise.kernels.reference import attention as kernels
from shardwise.ops import ring
from tests.ops.test_attention import check, operands, sharded
from tests.support import all_layouts, assert_same, distribute, sample, slow, world_meshes


@pytest.fixture
def small_rings(monkeypatch):
    monkeypatch.setattr(importlib.import_module("shardwise.ops.linalg.matmul"), "RING_FROM_BYTES", 1)


def peak_of(function):
    """The most bytes that a second call allocates at once."""
    function()
    sw.release_memory()
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def swapped(array, swaps):
    return array.mT if swaps else array


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize(
    ("left", "right"),
    [((5, 9), (9, 7)), slow((2, 9), (9, 2)), slow((2, 3, 9), (9, 7)), slow((2, 7, 9), (2, 9, 5))],
)
def test_a_product_and_its_gradients_in_any_layouts(small_rings, left, right):
    x, y, g = sample(left), sample(right, seed=1), sample((*left[:-1], right[-1]), seed=2)
    dy = x.mT @ g if y.ndim == x.ndim else (x.mT @ g).sum(0)
    rng, rings = np.random.default_rng(0), 0
    for mesh, (trans_x, trans_y) in itertools.product(world_meshes(), np.ndindex(2, 2)):
        pairs = list(itertools.product(all_layouts(mesh, x.ndim), all_layouts(mesh, y.ndim)))
        for index in rng.permutation(len(pairs))[:16]:
            a = distribute(swapped(x, trans_x), pairs[index][0], requires_grad=True)
            b = distribute(swapped(y, trans_y), pairs[index][1], requires_grad=True)
            with sw.profile() as profile:
                out = sw.matmul(a, b, trans_x=bool(trans_x), trans_y=bool(trans_y))
            rings += "matmul_piece" in str(profile)
            out.backward(g)
            assert_same(out, x @ y)
            assert_same(a.grad, swapped(g @ y.mT, trans_x))
            assert_same(b.grad, swapped(dy, trans_y))
    assert rings


@pytest.mark.ranks(3)
@pytest.mark.parametrize("dtype", [bool, np.int8, np.complex64, sw.bfloat16, np.float16])
def test_a_ring_keeps_the_dtype(small_rings, mesh, dtype):
    x, y = sample((12, 7), dtype), sample((7, 12), dtype, seed=1)
    with sw.comm_log() as log:
        out = sw.shard_tensor(x, mesh, [Shard(0)]) @ sw.shard_tensor(y, mesh, [Shard(0)])
    assert [(event.kind, event.op) for event in log.events] == [("all_to_all", "matmul")] * 2
    is_half = dtype in (sw.bfloat16, np.float16)
    assert_same(out, (x.astype(float) @ y.astype(float)).astype(dtype) if is_half else x @ y)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("wrap", [lambda function: function, slow(sw.compile)], ids=["eager", "compiled"])
def test_a_large_product_holds_two_pieces_and_sends_what_a_gather_would(mesh, wrap):
    arrays = sample((16, 2048), np.float32), sample((2048, 1024), np.float32, seed=1) / 45
    x, y = (sw.shard_tensor(array, mesh, [Shard(0)]) for array in arrays)
    # Enough rows that the rule moves y, and not the result.
    x = np.tile(x, (96, 1)).reshard([Shard(0)])
    product = wrap(lambda x, y: x @ y)
    with sw.comm_log() as log:
        out = product(x, y)
    assert log.bytes_received == y.nbytes * 3 // 4 and out.placements == (Shard(0),)
    assert_same(out, np.tile(arrays[0] @ arrays[1], (96, 1)), 1e-4)
    predicted = sw.explain(lambda: x @ y, rank=sw.rank())
    assert predicted.flops == 2 * x.size * 1024 // 4 and predicted.bytes_received == log.bytes_received
    assert peak_of(lambda: product(x, y)) < out.nbytes / 4 + y.nbytes * 0.75
    with sw.no_implicit_comm(), pytest.raises(UsageError, match="matmul would communicate"):
        x @ y


def test_a_ring_product_never_holds_a_whole_gradient():
    with sw.shapes_only():
        line = sw.ProcessMesh(range(16))
        x, y, g = (sw.zeros((4096, 4096), line, [Shard(0)], dtype=np.float32) for _ in range(3))
        x.requires_grad = y.requires_grad = True
    assert sw.explain(lambda: (x @ y).backward(g)).peak_bytes <= 9 * y.nbytes / 16


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("queries", "keys"), [(19, 19), (2, 2), slow(9, 22), slow(17, 10)])
def test_attention_on_a_split_sequence_stays_split(queries, keys, causal):
    arrays, layouts = operands(queries=queries, keys=keys, batch=1), [sharded(2)]
    if sw.world_size() == 4:
        grid = sw.init_mesh((2, 2))
        layouts += [sw.DistAttr(grid, m) for m in ([-1, -1, (1, 0), -1], [0, -1, 1, -1], [-1, 1, 0, -1])]
    masks = [None, sample((keys,), bool), sample((4, queries, keys)), np.full((1, 1), -1e3)]
    for layout, mask in zip(layouts * 4, masks, strict=False):
        with sw.comm_log() as log:
            assert check(arrays, [layout] * 3, causal=causal, mask=mask).dist_attr is layout
        assert {event.kind for event in log.events if event.op == "attention"} == {"all_to_all"}


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("dtype", "length", "wrap"),
    [(np.float64, 9, sw.compile), slow(np.float32, 1100, sw.compile), slow(sw.bfloat16, 300, lambda f: f)],
)
def test_ring_attention_drops_and_rounds_as_on_whole_keys(dtype, length, wrap):
    arrays = [array.astype(dtype) for array in operands(queries=length, keys=length, batch=2)]

    def run(q, k, v):
        out = sw.attention(
            q, k, v, causal=True, mask=np.arange(length) % 5 > 0, dropout=0.3, rng=sw.random.default_rng(1)
        )
        out.backward(arrays[3])
        return out, q.grad, k.grad, v.grad

    found, expected = (
        wrap(run)(*(distribute(array, sharded(axis), requires_grad=True) for array in arrays[:3]))
        for axis in (2, None)
    )
    for actual, whole in zip(found, expected, strict=True):
        assert_same(actual, whole.numpy())


@pytest.mark.ranks(4)
def test_every_rank_has_the_same_causal_work_in_every_turn(monkeypatch):
    pairs = []

    def counting(q, k, *rest, attend=kernels.attend_part, **options):
        pairs[-1] += np.tri(q.shape[2], k.shape[2], options["diagonal"]).sum()
        return attend(q, k, *rest, **options)

    def marking(*args, turns=ring.turns):
        for turn in turns(*args):
            pairs.append(0)
            yield turn

    monkeypatch.setattr(kernels, "attend_part", counting)
    monkeypatch.setattr(ring, "turns", marking)
    q, k, v = (distribute(array, sharded(2)) for array in operands(queries=64, keys=64)[:3])
    with sw.comm_log() as log:
        out = sw.attention(q, k, v, causal=True)
    assert pairs == [136, 128, 128, 128]
    assert log.bytes_received == (k.nbytes + v.nbytes) * 3 // 4 + sum(x.nbytes for x in (q, k, v, out)) // 8


def test_the_memory_of_ring_attention_follows_the_share():
    def peak(ranks):
        with sw.shapes_only():
            line, shape = sw.ProcessMesh(range(ranks)), (1, 8, 1024 * ranks, 64)
            q, k, v = (sw.zeros(shape, line, [Shard(2)], dtype=np.float32, requires_grad=True) for _ in "qkv")
        return sw.explain(lambda: sw.attention(q, k, v, causal=True).sum().backward()).peak_bytes

    assert peak(16) == peak(4)


@pytest.mark.slow
@pytest.mark.ranks(1, 4)
@pytest.mark.parametrize("dtype", [np.float32, sw.bfloat16, np.float64])
def test_explain_knows_what_attention_holds(dtype):
    arrays = [sample((1, 4, 2048, 64), dtype, seed) for seed in range(4)]
    q, k, v, g = (distribute(array, sharded(2), requires_grad=True) for array in arrays)

    @sw.compile
    def step():
        sw.attention(q, k, v, causal=True).backward(g.detach())
        grads, q.grad, k.grad, v.grad = (q.grad, k.grad, v.grad), None, None, None
        return grads

    measured = peak_of(step) + 4 * q.local.nbytes
    assert sw.explain(step, rank=sw.rank()).peak_bytes == pytest.approx(measured, rel=0.3)
