"""Each rule's op in plain NumPy, and a rank-by-rank run that shows whether an answer is sound.

A reference takes the blocks, `boxes` (the slices of the whole that they are), `shapes` (of the output
blocks) and the rule's options. Values are small whole numbers, so every order of summing gives the same.
"""

import numpy as np

from tests.simulation import assemble, scatter, slices_of


def matmul(x, y, *, trans_x=False, trans_y=False, **_):
    return [(x.mT if trans_x and x.ndim > 1 else x) @ (y.mT if trans_y and y.ndim > 1 else y)]


def embedding(ids, table, *, boxes, padding_idx=None, **_):
    rows = np.arange(boxes[1][0].start, boxes[1][0].stop)
    return [((ids[..., None] == rows) & (rows != padding_idx)) @ table]


def fused_linear_param_grad_add(x, dout, dweight=None, dbias=None, *, has_bias=True, **_):
    leading = tuple(range(x.ndim - 1))
    weight = np.tensordot(x, dout, (leading, leading)) + (0 if dweight is None else dweight)
    return [weight, dout.sum(leading) + (0 if dbias is None else dbias) if has_bias else None]


def _checksum(x, first_axis):
    """Depends on every element from `first_axis` on, and on where it stands; not linear."""
    tail = x.shape[first_axis:]
    weights = np.arange(1, np.prod(tail, dtype=int) + 1).reshape(tail)
    return (x * x * weights).sum(tuple(range(first_axis, x.ndim)))


def replicated(*blocks, out_shapes, **_):
    total = sum(_checksum(block, 0) for block in blocks)
    return [np.full(shape, total) for shape in out_shapes]


def default_data_parallel(*blocks, out_shapes, **_):
    rows = np.atleast_1d(sum(_checksum(block, 1) for block in blocks))
    return [np.multiply.outer(rows, np.ones(shape[1:])) for shape in out_shapes]


def softmax(x, *, axis=-1, **_):
    return [np.exp(x) / np.exp(x).sum(axis, keepdims=True)]


def layer_norm(x, scale, bias, *, axis, **_):
    rows = x.reshape(*x.shape[:axis], -1)
    mean, variance = rows.mean(-1), rows.var(-1)
    out = (rows - mean[..., None]) / np.sqrt(variance[..., None] + 1) * scale.ravel() + bias.ravel()
    return [out.reshape(x.shape), mean, variance]


REFERENCES = {
    "matmul": matmul,
    "embedding": embedding,
    "fused_linear_param_grad_add": fused_linear_param_grad_add,
    "replicated": replicated,
    "default_data_parallel": default_data_parallel,
    "softmax": softmax,
    "layer_norm": layer_norm,
    "add": lambda x, y, **_: [x + y],
    "multiply": lambda x, y, **_: [x * y],
    "add_n": lambda *terms, **_: [sum(terms)],
    "sum": lambda x, axis=None, keepdims=False, **_: [x.sum(axis, keepdims=keepdims)],
    "transpose": lambda x, axes, **_: [x.transpose(axes)],
    "reshape": lambda x, shape, shapes, **_: [x.reshape(shapes[0] if shapes else shape)],
    "concat": lambda *blocks, axis, **_: [np.concatenate(blocks, axis)],
    "split": lambda x, indices_or_sections, axis, **_: np.split(x, indices_or_sections, axis),
}


def whole_inputs(name, shapes):
    rng = np.random.default_rng(0)
    arrays = [None if shape is None else np.asarray(rng.integers(-4, 5, shape), float) for shape in shapes]
    if name == "embedding":
        arrays[0] = np.asarray(rng.integers(0, shapes[1][0], shapes[0]), float)
    return arrays


def run_whole(name, arrays, attrs, out_shapes=()):
    boxes = [None if array is None else tuple(map(slice, [0] * array.ndim, array.shape)) for array in arrays]
    return REFERENCES[name](*arrays, boxes=boxes, shapes=None, out_shapes=out_shapes, **attrs)


def _scattered(arrays, layouts):
    """For each rank, its block of each array."""
    blocks = [attr and scatter(array, attr) for array, attr in zip(arrays, layouts, strict=True)]
    return {rank: [b and b[rank] for b in blocks] for rank in next(filter(None, blocks))}


def _local_op(name, attrs, rank, arrays, layouts, results, result_layouts):
    boxes = [attr and slices_of(attr, a.shape, rank) for a, attr in zip(arrays, layouts, strict=True)]
    shapes = [
        attr and result[slices_of(attr, result.shape, rank)].shape
        for result, attr in zip(results, result_layouts, strict=True)
    ]
    unbatched = [None if result is None else result.shape for result in results]
    return lambda blocks: REFERENCES[name](*blocks, boxes=boxes, shapes=shapes, out_shapes=unbatched, **attrs)


def _assert_assembles(by_rank, expected, layouts):
    for index, (value, attr) in enumerate(zip(expected, layouts, strict=True)):
        if value is not None:
            blocks = {rank: results[index] for rank, results in by_rank.items()}
            assert np.allclose(assemble(blocks, value.shape, attr), value, rtol=1e-12, atol=1e-12)


def assert_sound(name, shapes, attrs, info, out_shapes=()):
    arrays = whole_inputs(name, shapes)
    expected = run_whole(name, arrays, attrs, out_shapes)
    assert [attr is None for attr in info.outputs] == [value is None for value in expected]
    by_rank = {
        rank: _local_op(name, attrs, rank, arrays, info.inputs, expected, info.outputs)(blocks)
        for rank, blocks in _scattered(arrays, info.inputs).items()
    }
    _assert_assembles(by_rank, expected, info.outputs)


def pull_back(op, blocks, gradients, skip=()):
    """The inputs' gradients by unit steps, which is exact for an op that is affine in each input."""

    def score(blocks):
        return sum(np.vdot(g, out) for g, out in zip(gradients, op(blocks), strict=True) if g is not None)

    base, found = score(blocks), [None] * len(blocks)
    for index, block in enumerate(blocks):
        if block is not None and index not in skip:
            steps = np.eye(block.size).reshape(block.size, *block.shape)
            changes = [score([*blocks[:index], block + step, *blocks[index + 1 :]]) - base for step in steps]
            found[index] = np.reshape(changes, block.shape)
    return found


def assert_gradient_sound(name, shapes, attrs, info):
    arrays, skip = whole_inputs(name, shapes), [0] if name == "embedding" else []
    results = run_whole(name, arrays, attrs)
    gradients = whole_inputs("gradients", [None if result is None else result.shape for result in results])
    expected = pull_back(lambda blocks: run_whole(name, blocks, attrs), arrays, gradients, skip)
    layouts, result_layouts = info.inputs[: len(arrays)], info.inputs[len(arrays) :]
    by_rank = {}
    for rank, blocks in _scattered(arrays + gradients, info.inputs).items():
        op = _local_op(name, attrs, rank, arrays, layouts, results, result_layouts)
        by_rank[rank] = pull_back(op, blocks[: len(arrays)], blocks[len(arrays) :], skip)
    _assert_assembles(by_rank, expected, info.outputs)
