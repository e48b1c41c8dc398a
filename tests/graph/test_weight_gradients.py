import tracemalloc

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

pytestmark = pytest.mark.ranks(3, 4)

FUSED = "fused_linear_param_grad_add"
X, DOUT, W = sample((7, 5)), sample((7, 6), seed=1), sample((5, 6), seed=2)
DW, DB = sample((5, 6), seed=3), sample((6,), seed=4)


def layouts():
    """For x, dout, dw and db: data parallel, with whole or sharded accumulators; by columns; by rows."""
    for mesh in world_meshes():
        last = mesh.ndim - 1
        for mappings in [
            ([0, -1], [0, -1], [-1, -1], [-1]),
            ([0, -1], [0, -1], [0, -1], [0]),
            ([-1, -1], [-1, last], [-1, last], [last]),
            ([-1, last], [-1, -1], [last, -1], [-1]),
            *([([0, -1], [0, 1], [-1, 1], [1])] if last else []),
        ]:
            yield [sw.DistAttr(mesh, mapping) for mapping in mappings]


def fused_nodes(step):
    return [node for node in step.program.nodes if node.name == FUSED]


def check(fn, arrays, attrs, *, fused=1, matmuls=0, has_bias=False):
    """`fn` takes plain arrays too. Compiled, it gives their values in eager mode's layouts."""
    step, expected = sw.compile(fn), fn(*arrays)
    tensors = [distribute(array, attr) for array, attr in zip(arrays, attrs, strict=False)]
    with sw.comm_log() as eager_log:
        eager = fn(*[tensor.copy() for tensor in tensors])
    with sw.comm_log() as log:
        results = step(*tensors)
    counts = step.program.op_counts
    assert (counts[FUSED], counts["matmul"] + counts["einsum"]) == (fused, matmuls), step.program
    assert any(node.attrs["has_bias"] for node in fused_nodes(step)) == has_bias
    assert len(log.events) <= len(eager_log.events)
    for result, twin, value in zip(results, eager, expected, strict=True):
        assert result.placements == twin.placements
        assert_same(result, value)
    for tensor, array in zip(tensors, arrays, strict=False):
        assert_same(tensor, array)
    return step


@pytest.mark.parametrize("has_bias", [True, False], ids=["pattern 1", "pattern 2"])
def test_a_linear_layers_backward_becomes_dx_and_the_fused_op(has_bias):
    for x_attr, dout_attr, w_attr, b_attr in layouts():
        w, b = distribute(W, w_attr, True), distribute(DB, b_attr, True)
        w.grad, b.grad = distribute(DW, w_attr), distribute(DB, b_attr)

        @sw.compile
        def step(x, dout, w=w, b=b):
            x = x.detach()
            x.requires_grad = True
            (x @ w + b if has_bias else x @ w).backward(dout)
            return x.grad

        for count in (1, 2, 3):
            dx = step(distribute(X, x_attr), distribute(DOUT, dout_attr))
            counts = step.program.op_counts
            assert (counts[FUSED], counts["matmul"], counts["add"], counts["sum"]) == (1, 1, 0, 0)
            assert fused_nodes(step)[0].attrs == {"multi_precision": False, "has_bias": has_bias}
            assert_same(dx, DOUT @ W.T)
            assert_same(w.grad, DW + count * X.T @ DOUT)
            assert_same(b.grad, DB + count * has_bias * DOUT.sum(0))


@pytest.mark.parametrize("has_bias", [False, True], ids=["patterns 3 and 4", "patterns 5 and 6"])
@pytest.mark.parametrize("outputs_first", [False, True], ids=["x first", "dout first"])
def test_a_bare_product_in_either_operand_order(has_bias, outputs_first):
    def fn(x, dout, dw, db):
        total = dw + (dout.T @ x if outputs_first else x.T @ dout)
        return (total, db + dout.sum(0)) if has_bias else (total,)

    for x, dout, dw, db in layouts():
        dw = dw.with_mapping(dw.dims_mapping[::-1]) if outputs_first else dw
        check(fn, (X, DOUT, DW.T if outputs_first else DW, DB), (x, dout, dw, db), has_bias=has_bias)


def add_n(terms):
    return sw.add_n(terms) if isinstance(terms[0], sw.DistTensor) else sum(terms)


def into_the_product(x, dout, dw):
    product = x.T @ dout
    product += dw
    return product


SPELLINGS = {
    "product first": lambda x, dout, dw: x.T @ dout + dw,
    "add_n": lambda x, dout, dw: add_n([x.T @ dout, dw]),
    "add_n of three": lambda x, dout, dw: add_n([dw, x.T @ dout, dw * 2]),
    "transposed product": lambda x, dout, dw: dw + (dout.T @ x).T,
    "einsum": lambda x, dout, dw: dw + np.einsum("bo,bi->io", dout, x),
    "stored transposed": lambda x, dout, dw: dw + (x.T * 2) @ dout,
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_other_spellings(name):
    for attrs in layouts():
        check(lambda *operands: (SPELLINGS[name](*operands),), (X, DOUT, DW), attrs)


def test_accumulating_into_the_product():
    for attrs in layouts():
        step = sw.compile(into_the_product)
        assert_same(step(*map(distribute, (X, DOUT, DW), attrs)), DW + X.T @ DOUT)
        assert step.program.op_counts[FUSED] == 1


def test_several_products_in_one_add_n_share_a_reduction():
    def fn(x, dout, dw):
        return (add_n([x.T @ dout, dw, (x + 1).T @ dout]),)

    step = check(fn, (X, DOUT, DW), next(layouts()), fused=2)
    assert sum(node.call.cost > 0 for node in step.program.nodes) == 1


LEADING_AXES = {
    "reshapes": lambda x, dout: x.reshape(-1, 5).T @ dout.reshape(-1, 6),
    "batched product": lambda x, dout: (x.swapaxes(1, 2) @ dout).sum(0),
    "tensordot": lambda x, dout: np.tensordot(x, dout, ((0, 1), (0, 1))),
}


@pytest.mark.parametrize("name", LEADING_AXES)
def test_leading_axes_are_seen_through(name):
    def fn(x, dout, dw, db):
        return db + dout.sum((0, 1)), dw + LEADING_AXES[name](x, dout)

    for x, dout, *totals in layouts():
        attrs = [attr.with_mapping((attr.dims_mapping[0], (), attr.dims_mapping[1])) for attr in (x, dout)]
        check(fn, (sample((7, 2, 5)), sample((7, 2, 6), seed=1), DW, DB), attrs + totals, has_bias=True)


def test_a_weight_with_an_axis_for_heads(mesh):
    def fn(x, dout, dw, db):
        return dw + np.einsum("bd,bhe->dhe", x, dout), db + dout.sum(0)

    arrays = (X, sample((7, 3, 2)), sample((5, 3, 2)), sample((3, 2)))
    for mappings in [
        ([-1, -1], [-1, 0, -1], [-1, 0, -1], [0, -1]),
        ([0, -1], [0, -1, -1], [-1] * 3, [-1] * 2),
    ]:
        check(fn, arrays, [sw.DistAttr(mesh, mapping) for mapping in mappings], has_bias=True)


@pytest.mark.parametrize("form", ["transposed x", "weight first", "weight stored as (out, in)"])
def test_backward_of_other_layers(mesh, form):
    forward, w, x, dout = {
        "transposed x": (lambda x, w: sw.matmul(x, w, trans_x=True), W, X.T, DOUT),
        "weight first": (lambda x, w: w @ x, W.T, X.T, DOUT.T),
        "weight stored as (out, in)": (lambda x, w: x @ w.T, W.T, X, DOUT),
    }[form]
    x, dout = (sw.shard_tensor(array, mesh, [Shard(array.shape.index(7))]) for array in (x, dout))
    w = sw.shard_tensor(w, mesh, requires_grad=True)
    step = sw.compile(lambda: forward(x, w).backward(dout))
    for _ in range(3):
        step()
    assert step.program.op_counts[FUSED] == 1 and not step.program.op_counts["add"]
    assert_same(w.grad, 3 * (X.T @ DOUT if w.shape == W.shape else DOUT.T @ X))


@pytest.mark.parametrize(
    ("dtype", "accumulator"),
    [(np.float16, np.float32), (sw.bfloat16, np.float32), (np.float32, np.float64), (np.float16, np.float16)],
)
def test_multi_precision_is_set_when_the_dtypes_differ(mesh, dtype, accumulator):
    x, dout = (sw.shard_tensor(a.astype(dtype), mesh, p) for a, p in [(X, None), (DOUT, [Shard(1)])])
    step = sw.compile(lambda x, dout, dw: dw + x.T @ dout)
    total = step(x, dout, sw.shard_tensor(DW.astype(accumulator), mesh, [Shard(1)]))
    assert fused_nodes(step)[0].attrs["multi_precision"] == (dtype != accumulator)
    exact = DW + X.astype(dtype).astype(float).T @ DOUT.astype(dtype).astype(float)
    assert_same(total, exact.astype(accumulator), 1e-2 if accumulator is np.float16 else 1e-6)


def test_it_does_not_fire_where_the_product_has_another_reader():
    def returned(x, dout, dw):
        product = x.T @ dout
        return dw + product, product

    def doubled(x, dout, dw):
        product = x.T @ dout
        return (product + product,)

    def broadcast(x, dout, dw):
        return (x.T @ dout + dw[0],)

    for attrs in layouts():
        for fn in (returned, doubled, broadcast):
            check(fn, (X, DOUT, DW), attrs, fused=0, matmuls=1)


def test_a_layers_output_plus_a_residual_is_left_alone(mesh):
    w, step = sw.shard_tensor(W, mesh, requires_grad=True), sw.compile(lambda x, w, h: h + x @ w)
    with sw.no_grad():
        assert_same(step(sw.shard_tensor(X, mesh), w, sw.shard_tensor(DOUT, mesh)), DOUT + X @ W)
    assert not step.program.op_counts[FUSED]


def test_every_layout_gives_the_same_values(mesh):
    matrices = list(all_layouts(mesh, 2))
    rng = np.random.default_rng(0)
    for _ in range(40):
        attrs = [matrices[index] for index in rng.integers(0, len(matrices), 3)]
        attrs.append(list(all_layouts(mesh, 1))[rng.integers(3)])
        step = sw.compile(lambda x, dout, dw, db: (dw + x.T @ dout, db + dout.sum(0)))
        dw, db = step(*map(distribute, (X, DOUT, DW, DB), attrs))
        assert_same(dw, DW + X.T @ DOUT)
        assert_same(db, DB + DOUT.sum(0))


@pytest.mark.parametrize("equation", ["bi,bo->io", "bi,bhe->ihe"])
def test_accumulating_in_place_needs_no_temporary_of_the_weights_size(mesh, equation):
    features = (384,) if "o" in equation else (12, 32)
    x, dout = sw.ones((4, 512), mesh), sw.ones((4, *features), mesh, [Shard(1)])
    total = sw.zeros((512, *features), mesh, [Shard(1)])
    step = sw.compile(lambda: total.__iadd__(np.einsum(equation, x, dout)))
    step()
    sw.release_memory()
    tracemalloc.start()
    step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < total.local.nbytes / 4
    assert_same(total, np.full(total.shape, 8.0))
