import numpy as np
import shardwise as sw
from shardwise import Shard

mesh = sw.init_mesh()
w = sw.shard_tensor(np.arange(12.0).reshape(4, 3), mesh, [Shard(0)])
sw.save("run/latest", {"model": {"w": w}, "step": 7})

state = sw.load("run/latest", mesh, placements={"model.w": [Shard(1)]})
assert state["step"] == 7 and (state["model"]["w"].numpy() == w.numpy()).all()


first_rank = sw.DistAttr(sw.ProcessMesh([0]), [-1, -1])
matrices = [name for name, info in sw.io.list_tensors("run/latest").items() if len(info.shape) == 2]
stage = sw.load("run/latest", mesh, dict.fromkeys(matrices, first_rank), only=matrices)
assert list(stage) == ["model.w"]  # with `only`, the result is flat
