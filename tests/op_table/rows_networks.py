"""Activations, norms, dropout and attention."""

import numpy as np
from scipy import special

import shardwise as sw
from tests.op_table.harness import Row, real


def normalized(x, weight=1, bias=0, axes=-1, centered=True, eps=1e-5):
    x = x - x.mean(axes, keepdims=True) if centered else x
    return x / np.sqrt((x * x).mean(axes, keepdims=True) + eps) * weight + bias


def attention(q, k, v, mask=0):
    k, v = (x.repeat(q.shape[1] // k.shape[1], axis=1) for x in (k, v))
    seen = np.tri(q.shape[2], k.shape[2], k.shape[2] - q.shape[2], bool)
    return special.softmax(np.where(seen, q @ k.mT / np.sqrt(q.shape[3]) + mask, -np.inf), -1) @ v


def dropped(x):
    return sw.dropout(x, 0.5, rng=sw.random.default_rng(3))


def dropped_on_one_rank(x):
    return x * dropped(sw.ones(x.shape, sw.ProcessMesh([sw.rank()]), dtype=x.dtype)).local


def on_a_split_sequence(*operands):
    return sw.attention(*(x.reshard([sw.Shard(2)] * x.mesh.ndim) for x in operands), causal=True)


ROWS = [
    Row(
        "attention around a ring",
        on_a_split_sequence,
        real(1, 2, 13, 2),
        real(1, 1, 13, 2, seed=1),
        real(1, 1, 13, 1, seed=2),
        reference=attention,
        layouts=3,
    ),
    Row("gelu", sw.gelu, real(5, 3), reference=lambda x: x * special.ndtr(x), layouts=5),
    Row("silu", sw.silu, real(5, 3), reference=lambda x: x * special.expit(x), layouts=4),
    Row("sigmoid", sw.sigmoid, real(5, 3), reference=special.expit, layouts=4),
    Row("relu", sw.relu, real(5, 3) + 0.01, reference=lambda x: np.maximum(x, 0), layouts=4),
    Row("dropout", dropped, real(5, 3), reference=dropped_on_one_rank, layouts=5),
    Row("softmax", sw.softmax, real(5, 3), reference=lambda x: special.softmax(x, -1)),
    Row("log_softmax", sw.log_softmax, real(5, 3), reference=lambda x: special.log_softmax(x, -1)),
    Row("logsumexp", sw.logsumexp, real(5, 3), reference=special.logsumexp, layouts=6),
    Row("layer_norm", sw.layer_norm, real(5, 3), real(3, seed=1), real(3, seed=2), reference=normalized),
    Row(
        "layer_norm over two axes",
        lambda x, weight: sw.layer_norm(x, weight, axis=1),
        real(3, 2, 3),
        real(2, 3, seed=1),
        reference=lambda x, weight: normalized(x, weight, axes=(1, 2)),
        layouts=8,
    ),
    Row(
        "rms_norm",
        sw.rms_norm,
        real(5, 3),
        real(3, seed=1),
        reference=lambda x, weight: normalized(x, weight, centered=False, eps=1e-6),
    ),
    Row(
        "attention, grouped and with a learned mask",
        lambda q, k, v, mask: sw.attention(q, k, v, causal=True, mask=mask),
        real(2, 6, 2, 2),
        real(2, 3, 3, 2, seed=1),
        real(2, 3, 3, 1, seed=2),
        real(6, 1, 3, seed=3),
        reference=attention,
        layouts=20,
    ),
]
