"""The ops behind layers and optimizers."""

import numpy as np

import shardwise as sw
from shardwise.ops.buckets import reduced_together
from shardwise.ops.nn.linear import linear
from shardwise.ops.nn.positions import rotate, store_at
from shardwise.ops.nn.updates import sum_of_squares
from tests.op_table.harness import Row, integers, real

COS, SIN = np.cos(real(3, 2)), np.sin(real(3, 2))


def turned(x):
    pairs = (x[..., :2] + 1j * x[..., 2:]) * (COS + 1j * SIN)
    return np.concatenate([pairs.real, pairs.imag], axis=-1)


def stored(cache, new):
    cache = cache.copy()
    cache[:, :, [3, 1]] = new
    return cache


def leaf(x):
    x = x.reshard(x.dist_attr.reduced()).detach()
    x.requires_grad = True
    return x


def stepped(kind, w, grad):
    w = leaf(w)
    w.grad = grad
    kind([w], 0.5, weight_decay=0.5).step()
    return w.detach()


def owing_everywhere(x):
    attr = x.dist_attr
    return x.reshard(sw.DistAttr(x.mesh, [[d for d in dims if d] for dims in attr.dims_mapping], [0]))


def sparse_gradient(ids, table, g):
    table = leaf(table)
    sw.embedding(ids, table, sparse=True).backward(g)
    return table.grad.detach()


ROWS = [
    Row(
        "linear",
        lambda *operands: linear(*operands, axes=1),
        real(5, 3),
        real(3, 2),
        real(2),
        reference=lambda x, w, b: x @ w + b,
    ),
    Row(
        "linear of a vector",
        lambda x, w: linear(x, w, None, axes=1),
        real(3),
        real(3, 2),
        reference=np.matmul,
        layouts=6,
    ),
    Row(
        "linear over heads",
        lambda *operands: linear(*operands, axes=2),
        real(2, 3, 2),
        real(3, 2, 3, 2),
        real(3, 2),
        reference=lambda x, w, b: np.tensordot(x, w) + b,
        layouts=8,
    ),
    Row("rotate", lambda x: rotate(x, COS, SIN, back=False), real(5, 3, 4), reference=turned, layouts=8),
    Row(
        "store_at",
        lambda cache, new: store_at(cache, new, np.array([3, 1])),
        real(2, 3, 5, 2),
        real(2, 3, 2, 2),
        reference=stored,
        gradient=False,
        layouts=8,
    ),
    Row(
        "sgd",
        lambda w, grad: stepped(sw.optim.SGD, w, grad),
        real(5, 3),
        real(5, 3),
        reference=lambda w, grad: 0.75 * w - grad / 2,
        gradient=False,
        layouts=6,
    ),
    Row(
        "adamw",
        lambda w, grad: stepped(sw.optim.AdamW, w, grad),
        real(5, 3),
        real(5, 3),
        reference=lambda w, grad: 0.75 * w - grad / (np.abs(grad) + 1e-8) / 2,
        gradient=False,
        layouts=6,
    ),
    Row("sum of squares", sum_of_squares, real(5, 3), reference=lambda x: (x * x).sum(), gradient=False),
    Row(
        "reduced together",
        lambda x, y: tuple(reduced_together([owing_everywhere(x), owing_everywhere(y)], "test")),
        real(5, 3),
        real(3),
        reference=lambda x, y: (x, y),
        gradient=False,
        layouts=8,
    ),
    Row(
        "sparse gradient",
        sparse_gradient,
        integers(6, high=5),
        real(5, 3),
        real(6, 3),
        reference=lambda ids, table, g: np.eye(5)[ids].T @ g,
        gradient=False,
        layouts=8,
    ),
]
