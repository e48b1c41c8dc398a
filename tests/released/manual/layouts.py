import numpy as np
import shardwise as sw
from shardwise import Partial, Replicate, Shard

mesh = sw.init_mesh((2, 2), ("dp", "tp"))
x = sw.shard_tensor(np.arange(30.0).reshape(5, 6), mesh, [Shard(0), Shard(1)])
sw.visualize(x)


sw.visualize(x.reshard({"tp": Shard(1)}))


sw.visualize(sw.zeros(3, mesh, [Shard(0), Shard(0)]))
sw.visualize(sw.zeros(8, mesh, [Shard(0, order=1), Shard(0, order=0)]))


total = x.sum(axis=0)
sw.visualize(total)


assert (2 * total).placements == (Partial(), Shard(0))
with sw.comm_log() as log:
    np.exp(total), np.sqrt(total), total + 4
assert len(log.events) == 1
assert total.placements == (Replicate(), Shard(0))


stage = x.reshard([Shard(1)], mesh=mesh.submesh(dp=1))
assert (stage.local is None) == (sw.rank() < 2)


large = sw.ProcessMesh(np.arange(4096).reshape(512, 8), ("dp", "tp"))
sw.visualize(sw.TensorSpec((8192, 1024), sw.DistAttr(large, ["dp", -1])))
