"""Works whose traffic depends on the data: a sort, and a step of SGD on bags of rows of a split table."""

from functools import partial

import numpy as np
from mpi4py import MPI
from scipy.sparse import csr_array

import shardwise as sw
from benchmarks import works
from benchmarks.by_hand import joined, mine
from benchmarks.timing import Contender, Trial, comm

SORTED = 8_000_000
ROWS, WIDTH, BAGS, LENGTH, RATE = 100_000, 32, 512, 100, 0.01


def by_rows(array: np.ndarray, **options) -> sw.DistTensor:
    return sw.shard_tensor(array, sw.init_mesh(), [sw.Shard(0)], **options)


def unsorted() -> np.ndarray:
    return np.random.default_rng(0).standard_normal(SORTED)


def sort() -> Trial:
    x = by_rows(unsorted())

    def step() -> sw.DistTensor:
        # Below the limit, the result would be replicated afterwards.
        limit = sw.set_fallback_limit(0)
        ordered = np.sort(x)
        sw.set_fallback_limit(limit)
        return ordered

    return Trial(step, sw.DistTensor.numpy)


def bag_operands() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The ids, the table, and the gradient of the bags' sums."""
    ids = np.random.default_rng(0).integers(0, ROWS, (BAGS, LENGTH))
    return ids, works.normal(ROWS, WIDTH, scale=0.01), works.normal(BAGS, WIDTH)


def bag_step(wrap=lambda step: step) -> Trial:
    ids, table, g = map(by_rows, bag_operands())
    table.requires_grad = True
    optimizer = sw.optim.SGD([table], RATE)

    def step() -> sw.DistTensor:
        sums = sw.embedding_bag(ids, table, sparse=True)
        optimizer.zero_grad()
        sums.backward(g)
        optimizer.step()
        return sums

    return Trial(wrap(step), lambda sums: [*sums.numpy(), *table.numpy()])


def bag_step_by_hand() -> Trial:
    """Ids go to their owners once. A sparse matrix sums the bags there, and its transpose their gradients."""
    ids, table, g = map(mine, bag_operands())
    bag_of = np.repeat(np.arange(len(ids)), LENGTH)

    def step() -> np.ndarray:
        flat = ids.ravel()
        owners = flat // len(table)
        sent = flat[owners.astype(np.uint8).argsort(kind="stable")].astype(np.int32)
        lengths = np.bincount(owners * len(ids) + bag_of, minlength=BAGS)
        arriving = np.empty_like(lengths)
        comm.Alltoall(lengths, arriving)
        rows = np.empty(arriving.sum(), np.int32)
        counts = [each.reshape(comm.size, -1).sum(axis=1) for each in (lengths, arriving)]
        comm.Alltoallv((sent, counts[0]), (rows, counts[1]))
        rows -= comm.rank * len(table)
        ends, ones = np.append(0, arriving.cumsum()).astype(np.int32), np.ones(len(rows), np.float32)
        sums = np.empty_like(g)
        comm.Reduce_scatter_block(csr_array((ones, rows, ends), (BAGS, len(table))) @ table, sums, MPI.SUM)

        all_g = np.empty((BAGS, WIDTH), np.float32)
        comm.Allgather(g, all_g)
        is_used = np.zeros(len(table), bool)
        is_used[rows] = True
        used, places = np.flatnonzero(is_used), is_used.cumsum(dtype=np.int32)[rows] - 1
        updated = csr_array((ones, places, ends), (BAGS, len(used))).T @ (-RATE * all_g)
        updated += table.take(used, 0)
        table[used] = updated
        return sums

    return Trial(step, lambda sums: [*joined(sums), *joined(table)])


def bag_step_with_dtensor() -> Trial:
    """DTensor has no rule for `embedding_bag` and no sparse gradients, so it sums a dense look-up."""
    from benchmarks.with_dtensor import functional, spread, torch, whole

    ids, table, g = (spread(array, "S0") for array in bag_operands())
    table = torch.nn.Parameter(table)
    optimizer = torch.optim.SGD([table], RATE)

    def step():
        sums = functional.embedding(ids, table).sum(1).redistribute(placements=g.placements)
        optimizer.zero_grad()
        sums.backward(g)
        optimizer.step()
        return sums

    return Trial(step, lambda sums: [*whole(sums), *whole(table)])


WORKS: dict[str, Contender] = {
    "shardwise": {"sort": sort, "bag step": bag_step},
    "compiled": {"bag step": partial(bag_step, sw.compile)},
    "by hand": {"bag step": bag_step_by_hand},
    "DTensor": {"bag step": bag_step_with_dtensor},
    "NumPy": {"sort": lambda: Trial(partial(np.sort, unsorted()), np.asarray)},
}
