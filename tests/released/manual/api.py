import numpy as np

import shardwise as sw
from shardwise import Partial, Replicate, Shard

mesh = sw.init_mesh((-1, 2), ("dp", "tp"))
assert mesh == sw.ProcessMesh([[0, 1], [2, 3]], dim_names=("dp", "tp"))
assert mesh.submesh(dp=1).ranks == (2, 3)


attr = sw.DistAttr(mesh, [[1, 0], -1])
assert attr.dims_mapping == ((1, 0), ())
assert attr.placements == [Shard(0, order=1), Shard(0, order=0)]


x = sw.shard_tensor(np.arange(40.0).reshape(5, 8), mesh, {"dp": Shard(0)})
assert x.local.shape == ((3, 8) if sw.rank() < 2 else (2, 8))
with x.edit_local() as block:
    block /= 40


with sw.comm_log() as log:
    x.reshard([Shard(1), Replicate()])
if sw.rank() == 0:
    print(log)


w = sw.shard_tensor(np.ones((8, 6)), mesh, {"tp": Shard(1)}, requires_grad=True)
np.tanh(x @ w).mean().backward()
assert w.grad.placements == [Partial(), Shard(1)]
sw.optim.SGD([w], lr=0.1).step()


cluster = sw.ProcessMesh(np.arange(4096).reshape(512, 8), ("dp", "tp"))
tokens = sw.TensorSpec((4096, 1024), sw.DistAttr(cluster, ["dp", "tp"]))
weight = sw.TensorSpec((1024, 256), sw.DistAttr(cluster, ["tp", -1]))
info = sw.rules.get_rule("matmul").infer_forward([tokens, weight])
assert info.outputs[0].placements == [Shard(0), Partial()]


rule = sw.rules.register_rule("distances", "id,jd->ij", whole="d")
assert rule.infer_forward([tokens, tokens]).outputs[0].partial == {}
