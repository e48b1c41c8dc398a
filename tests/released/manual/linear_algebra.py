import numpy as np
import shardwise as sw

mesh = sw.init_mesh()
a = sw.random.default_rng(0).normal((10_000, 8), mesh, [sw.Shard(0)])

q, r = np.linalg.qr(a)  # q is sharded like a; each rank sends one 8 x 8 triangle
gram = np.einsum("ni,nj->ij", q, q)  # a partial sum: nothing is sent yet
assert np.allclose(gram, np.eye(8))

spectra = np.fft.rfft(a, axis=1)  # axis 1 is whole: nothing is sent
ordered = np.sort(a, axis=0)  # one all-to-all moves the shards to axis 1
