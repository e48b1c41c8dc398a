"""Matrix products, lookups, the loss and moves."""

import importlib
from unittest import mock

import numpy as np

import shardwise as sw
from tests.op_table.harness import Row, integers, real


def cross_entropy(logits, labels):
    logs = logits - np.log(np.exp(logits).sum(-1, keepdims=True))
    return -logs[np.arange(len(labels)), labels][labels != 1].mean()


def smoothed(logits, labels):
    logs, weight = logits - np.log(np.exp(logits).sum(-1, keepdims=True)), np.arange(1.0, 4)
    return -((0.75 * np.eye(3)[labels] + 0.25 / 3) * weight * logs).sum() / weight[labels].sum()


def fused(x, dout, dweight, dbias):
    return dweight + x.T @ dout, dbias + dout.sum(0)


def reshard_twice(x):
    return x.reshard([sw.Shard(1)] * x.mesh.ndim).reshard([sw.Partial()] * x.mesh.ndim)


def around_a_ring(x, y):
    rows = [sw.Shard(0)] * x.mesh.ndim
    with mock.patch.object(importlib.import_module("shardwise.ops.linalg.matmul"), "RING_FROM_BYTES", 1):
        return x.reshard(rows) @ y.reshard(rows)


ROWS = [
    Row(
        "cross_entropy, smoothed and weighted",
        lambda *operands: sw.cross_entropy(*operands, weight=np.arange(1.0, 4), label_smoothing=0.25),
        real(5, 3),
        integers(5, high=3),
        reference=smoothed,
        layouts=4,
    ),
    Row("matmul around a ring", around_a_ring, real(9, 5), real(5, 3), reference=np.matmul, layouts=4),
    Row("matmul", np.matmul, real(5, 3), real(3, 2)),
    Row("matmul, batched and broadcast", np.matmul, real(2, 1, 3, 2), real(3, 2, 1), layouts=8),
    Row("matmul of a batch and a matrix", np.matmul, real(2, 3, 2), real(2, 5), layouts=8),
    Row(
        "matmul, transposed",
        lambda x, y: sw.matmul(x, y, trans_x=True, trans_y=True),
        real(3, 5),
        real(2, 3),
        reference=lambda x, y: x.T @ y.T,
        layouts=8,
    ),
    Row("matrix times vector", np.matmul, real(5, 3), real(3), layouts=6),
    Row("vector times matrix", np.matmul, real(5), real(5, 3), layouts=6),
    Row("vector times vector", np.matmul, real(5), real(5, seed=1), layouts=4),
    Row("matmul of integers", np.matmul, integers(5, 3, dtype=np.int32), integers(3, 2), layouts=4),
    Row("matmul over nothing", np.matmul, real(3, 0), real(0, 2), layouts=4),
    Row(
        "add_n",
        lambda *terms: sw.add_n(terms),
        *(real(5, 3, seed=s) for s in range(3)),
        reference=lambda *t: sum(t),
    ),
    Row(
        "fused", sw.fused_linear_param_grad_add, real(5, 3), real(5, 2), real(3, 2), real(2), reference=fused
    ),
    Row("embedding", sw.embedding, integers(3, 2, high=5), real(5, 3), reference=lambda ids, w: w[ids]),
    Row(
        "embedding with padding",
        lambda ids, w: sw.embedding(ids, w, padding_idx=2),
        np.array([2, 0, 4, 2, 0]),
        real(5, 3),
        reference=lambda ids, w: w[ids] * (ids != 2)[:, None],
        layouts=6,
    ),
    Row(
        "cross_entropy",
        lambda logits, labels: sw.cross_entropy(logits, labels, ignore_index=1),
        real(5, 3),
        np.array([1, 1, 0, 2, 0]),
        reference=cross_entropy,
    ),
    Row("reshard", reshard_twice, real(5, 3), reference=lambda x: x),
]
