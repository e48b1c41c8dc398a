"""Programs that go on after an error which only some ranks had, for test_caught_errors.py."""

import sys
from contextlib import suppress

import numpy as np

import shardwise as sw

mesh = sw.init_mesh()


def sharded(array):
    return sw.shard_tensor(np.asarray(array), mesh, [sw.Shard(0)])


table = sw.shard_tensor(np.arange(10.0).reshape(5, 2), mesh, requires_grad=True)
batches = [sharded([0, 1]), sharded([2, 99]), sharded([3, 4])]


def factored(matrices, jitters):
    for jitter in jitters:
        with suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(matrices + jitter * np.eye(2))


def retries():
    return factored(sharded([np.eye(2), -2 * np.eye(2)]), [0, 3]).numpy()


def retries_after_all_failed():
    return factored(sharded([-np.eye(2), -3 * np.eye(2)]), [0, 2, 4]).numpy()


def skips():
    means = []
    for ids in batches:
        with suppress(IndexError):
            means.append(float(sw.embedding(ids, table).mean()))
    return means


def skips_the_last():
    batches.pop()
    return skips()


def skips_on_a_grid():
    grid = sw.init_mesh((2, 2))
    columns = sw.ones((5, 2), grid, [sw.Replicate(), sw.Shard(1)])
    for ids in ([2, 99], [3, 4]):
        with suppress(IndexError):
            rows = sw.embedding(sw.shard_tensor(np.array(ids), grid, [sw.Shard(0), sw.Replicate()]), columns)
            return float(np.tanh(rows.sum(axis=1)).sum())


def accumulates_gradients():
    for ids in batches * 50:
        with suppress(IndexError):
            sw.embedding(ids, table).sum().backward()
    return table.grad.numpy()


def saves():
    sw.save("checkpoint", {"factor": factored(sharded([np.eye(2), -2 * np.eye(2)]), [0, 3])})


def overflows():
    x = sharded([1.0, 1e300])
    try:
        with np.errstate(over="raise"):
            y = x * x
    except FloatingPointError:
        y = x * 0
    return y.numpy()


def raises_in_its_own_op():
    @sw.define_op("checked", "i->i")
    def checked(block):
        if (block < 0).any():
            raise KeyError("negative")
        return block + 1

    x = sharded([1.0, -1.0])
    with suppress(KeyError):
        x[...] = checked(x)
    return float(x.sum())


if __name__ == "__main__":
    program = globals()[sys.argv[1]]
    print("got", (sw.compile(program) if "compiled" in sys.argv else program)())
