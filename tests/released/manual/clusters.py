from mpi4py import MPI

import shardwise as sw

solvers = MPI.COMM_WORLD.Split(color=MPI.COMM_WORLD.rank % 2)
sw.init(solvers, abort_on_error=False)
print(sw.rank(), "of", sw.world_size())
