"""Ops that send rows where their data says: look-ups, scatters, order, experts and per-rank code."""

import numpy as np
from scipy.special import erf, softmax

import shardwise as sw
from shardwise.runtime.mode import switched
from tests.op_table.harness import Row, integers, real
from tests.op_table.rows_training import leaf

TIES = np.array([3.0, np.nan, 1, 3, -np.inf, 1, 3, np.nan, 0])
BAGS, WEIGHTS, TABLE = integers(5, 4, high=7), real(5, 4, seed=1), real(7, 3)
IDS = np.array([4, 0, -1, 2, 0, 4, 4])


def split(function):
    """With its result as the rule leaves it."""

    def call(*tensors):
        with switched(released_layouts=False):
            return function(*tensors)

    return call


def by_rows(x):
    """Split over all ranks, so that a row's few cases are sure to route."""
    if not isinstance(x, sw.DistTensor):
        return x
    return x.reshard(sw.DistAttr(x.mesh, [list(range(x.mesh.ndim))[::-1], *[-1] * (x.ndim - 1)]))


def on_rows(function):
    return split(lambda *tensors: function(*map(by_rows, tensors)))


def changed(change):
    def call(x, *rest):
        x = x.copy()
        change(x, *rest)
        return x

    return call


def at(ufunc):
    return changed(lambda x, ids, *values: ufunc.at(x, ids, *values))


def write(x, ids, values):
    x[ids] = values


def bag_sums(ids, table, weights=1.0, skip=-1):
    return (table[ids] * (weights * (ids != skip))[..., None]).sum(axis=1)


def sparse_gradients(ids, table, g):
    table = leaf(table)
    sw.embedding_bag(ids, table, padding_idx=1, sparse=True).backward(g)
    sw.embedding(ids[:, 0], table, sparse=True).backward(g)
    sw.optim.clip_grad_norm([table], 1.0)
    return table.grad.detach()


def plain_gradients(ids, table, g):
    total = np.zeros_like(table)
    np.add.at(total, ids, g[:, None] * (ids != 1)[..., None])
    np.add.at(total, ids[:, 0], g)
    return total / (np.linalg.norm(total) + 1e-6)


def largest(x, k, axis):
    order = np.argsort(-x, axis, kind="stable").take(range(k), axis)
    return np.take_along_axis(x, order, axis), order


def experts(x, router, up, down):
    with sw.nn.unfilled():
        layer = sw.nn.MixtureOfExperts(3, 2, 5, x.mesh, dtype=x.dtype, device=x.device)
    layer.router, layer.up, layer.down = router, up, down
    return layer(x), layer.balancing_loss(x)


def plain_experts(x, router, up, down):
    probabilities = softmax(x @ router, axis=-1)
    gates, choices = largest(probabilities, 2, -1)
    before = np.einsum("...w,...kwh->...kh", x, up[choices])
    outputs = np.einsum("...kh,...khw->...kw", before * (1 + erf(before / 2**0.5)) / 2, down[choices])
    shares = np.bincount(choices.ravel(), minlength=5) / choices.size
    mixed = (outputs * gates[..., None]).sum(axis=-2) / gates.sum(axis=-1, keepdims=True)
    return mixed, 5 * shares @ probabilities.reshape(-1, 5).mean(axis=0)


def per_rank(x):
    return sw.from_local(3 * x.to_local(), x.mesh, x.dist_attr, shape=x.shape)


def there_and_back(x):
    x = by_rows(x)
    mine = x.to_local()
    if sw.rank() in x.mesh:
        counts = np.bincount((np.arange(len(mine)) + sw.rank()) % 3 % x.mesh.size(), minlength=x.mesh.size())
        rows, counts = sw.all_to_all(mine, counts, x.mesh)
        mine = sw.all_to_all(rows * rows, counts, x.mesh)[0]
    return sw.from_local(mine, x.mesh, x.dist_attr)


EXPERTS = real(3, 5), real(5, 3, 2), real(5, 2, 3)

ROWS = [
    Row("index", on_rows(lambda x, ids: x[ids]), real(5, 3), IDS, layouts=2),
    Row("index of two axes", lambda x, i, j: x[i, j], real(5, 3), IDS, IDS % 3),
    Row("take_along_axis", on_rows(lambda x, i: np.take_along_axis(x, i, 0)), TABLE, BAGS[:, :3], layouts=2),
    Row(
        "embedding",
        on_rows(lambda ids, w: sw.embedding(ids, w, padding_idx=2)),
        BAGS,
        TABLE,
        reference=lambda ids, w: w[ids] * (ids != 2)[..., None],
        layouts=2,
    ),
    Row("bags", lambda i, t, w: sw.embedding_bag(i, t, weights=w), BAGS, TABLE, WEIGHTS, reference=bag_sums),
    Row(
        "means of bags with padding",
        on_rows(lambda ids, table: sw.embedding_bag(ids, table, "mean", padding_idx=-1)),
        BAGS,
        TABLE,
        reference=lambda ids, table: bag_sums(ids, table, skip=6) / (ids != 6).sum(axis=1, keepdims=True),
        layouts=2,
    ),
    Row(
        "sparse gradients",
        sparse_gradients,
        BAGS,
        TABLE,
        real(5, 3),
        reference=plain_gradients,
        gradient=False,
    ),
    Row("write", changed(write), real(5, 3), IDS[:6].reshape(2, 3), real(2, 3, 3), layouts=8),
    Row(
        "write one row",
        on_rows(changed(lambda x, ids: write(x, ids, [1, 2, 3]))),
        real(5, 3),
        IDS[:3],
        layouts=2,
    ),
    Row("add.at", at(np.add), real(5, 3), IDS, real(7, 3)),
    *(
        Row(f"{ufunc.__name__}.at", on_rows(at(ufunc)), real(5), IDS, real(7), layouts=1)
        for ufunc in (np.subtract, np.multiply, np.divide, np.maximum, np.logaddexp)
    ),
    Row("negative.at", on_rows(at(np.negative)), real(5, 2), IDS, layouts=1),
    Row("minimum.at with plain indices", changed(lambda x: np.minimum.at(x, IDS, 0)), real(5, 2), layouts=2),
    Row(
        "put_along_axis",
        changed(lambda x, ids, values: np.put_along_axis(x, ids, values, 1)),
        real(5, 7),
        BAGS,
        WEIGHTS,
        layouts=6,
    ),
    Row("sort", on_rows(np.sort), real(9), layouts=2),
    Row("sort of two columns", on_rows(lambda x: np.sort(x, 0)), real(9, 2), layouts=2),
    Row(
        "argsort",
        on_rows(lambda x: np.argsort(x, stable=True)),
        TIES,
        gradient=False,
        partial=False,
        layouts=2,
    ),
    Row("partition", on_rows(lambda x: np.partition(x, 1)[:, 1]), real(3, 5), layouts=2),
    Row("argpartition", split(lambda x: np.argpartition(x, [0, 3], 0)[[0, 3]]), real(5, 3), layouts=3),
    Row("topk", lambda x: sw.topk(x, 3, 0), real(5, 3), reference=lambda x: largest(x, 3, 0)),
    Row("searchsorted", split(lambda a, v: np.searchsorted(a, v, "right")), np.sort(BAGS, None), BAGS[:3]),
    Row(
        "routed searchsorted",
        on_rows(np.searchsorted),
        np.sort(TIES),
        TIES,
        gradient=False,
        partial=False,
        layouts=1,
    ),
    Row("isin", split(np.isin), integers(3, 2), integers(5, seed=1), layouts=6),
    Row("unique", split(np.unique_all), integers(5, 3, high=7), layouts=4),
    Row("unique with a gradient", on_rows(np.unique), real(5), layouts=1),
    Row("median", split(lambda x: (np.median(x), np.median(x, 0))), real(6, 3)),
    Row("quantiles", split(lambda x: np.quantile(x, [0.1, 0.7], axis=(0, 2))), real(5, 2, 2), layouts=4),
    Row(
        "nanpercentile",
        on_rows(lambda x: np.nanpercentile(x, 40)),
        TIES,
        gradient=False,
        partial=False,
        layouts=1,
    ),
    Row("experts", experts, real(2, 3, 3), *EXPERTS, reference=plain_experts, layouts=8),
    Row("expert parallelism", on_rows(experts), real(7, 3), *EXPERTS, reference=plain_experts, layouts=1),
    Row("per-rank code", per_rank, real(5, 3), reference=lambda x: 3 * x, partial=False),
    Row("all_to_all", there_and_back, real(9, 2), reference=lambda x: x * x, layouts=2),
]
