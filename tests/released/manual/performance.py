import shardwise as sw

mesh = sw.init_mesh()
x = sw.ones((512, 512), mesh, [sw.Shard(1)])
with sw.profile("trace.json") as profile:  # all ranks enter; the path is optional
    sw.relu(x @ x.T)
if sw.rank() == 0:
    print(profile)
