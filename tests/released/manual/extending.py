import numpy as np
import shardwise as sw


def gradient(g, out, x, centers):
    pull = 2 * g[:, :, None] * (x[:, None] - centers)
    return pull.sum(axis=1), -pull.sum(axis=0)


@sw.define_op("squared_distances", "nd,kd->nk", gradient=gradient)
def squared_distances(x, centers):
    return ((x[:, None] - centers) ** 2).sum(axis=-1)


mesh = sw.init_mesh()
points = sw.shard_tensor(np.ones((7, 3)), mesh, [sw.Shard(0)], requires_grad=True)
distances = squared_distances(points, np.zeros((2, 3)))
assert distances.placements == (sw.Shard(0),)
distances.sum().backward()
assert np.allclose(points.grad, 4)


x = np.random.default_rng(0).normal(size=(5, 3))
sw.check_op(squared_distances, x, x[:2] + 1)


@sw.define_op("center_rows", "ij->ij")
def center_rows(x):
    return x - x.mean(axis=1, keepdims=True)


try:
    sw.check_op(center_rows, x)
except sw.ShardwiseError as error:
    print(str(error).splitlines()[0])


@sw.define_op("center_whole_rows", "ij->ij", whole="j")
def center_whole_rows(x):
    return x - x.mean(axis=1, keepdims=True)


print(sw.check_op(center_whole_rows, x).missed)
