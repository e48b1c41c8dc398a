"""The largest singular values of a tall matrix, by a randomized SVD with the matrix split by rows.

    shardwise run -n 4 -m shardwise.examples.randomized_svd --rows 200000
    shardwise run -n 4 -m shardwise.examples.randomized_svd --matrix data.npy

`randomized_svd` is plain NumPy, and runs unchanged on ordinary arrays. On a sharded matrix, its traffic
does not depend on the number of rows.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

import shardwise as sw
from shardwise.examples.common import add_device_option, fail, positive, say


def randomized_svd(
    a: Any, rank: int, *, oversampling: int = 10, power_iterations: int = 2, seed: int = 0
) -> tuple[Any, Any, Any]:
    """u, s and vt of a real matrix, cut to `rank`: sample its range, then decompose it within that range."""
    width = min(rank + oversampling, *a.shape)
    probes = np.random.default_rng(seed).normal(size=(a.shape[1], width))
    basis = np.linalg.qr(a @ probes.astype(np.result_type(a.dtype, np.float32))).Q
    for _ in range(power_iterations):
        basis = np.linalg.qr(a @ np.linalg.qr(a.T @ basis).Q).Q
    u, s, vt = np.linalg.svd(basis.T @ a, full_matrices=False)
    return basis @ u[:, :rank], s[:rank], vt[:rank]


def decaying_matrix(rows: int, columns: int, mesh: sw.ProcessMesh, device: str = "cpu") -> sw.DistTensor:
    """A random matrix whose singular values are near 1, 1/2, 1/4 and so on. No rank makes all of it."""
    rng, count = sw.random.default_rng(0), min(columns, 40)
    left = rng.normal((rows, count), mesh, [sw.Shard(0)], device=device)
    right = np.linalg.qr(rng.normal((columns, count), mesh, device=device)).Q
    return left @ (right * 0.5 ** np.arange(count) / rows**0.5).T


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--matrix", type=Path, help="a .npy file, in place of a random matrix")
    parser.add_argument("--rows", type=positive, default=20_000)
    parser.add_argument("--columns", type=positive, default=500)
    parser.add_argument("--rank", type=positive, default=10, help="how many singular values to find")
    add_device_option(parser)
    options = parser.parse_args(arguments)

    mesh = sw.init_mesh()
    if options.matrix is None:
        a = decaying_matrix(options.rows, options.columns, mesh, options.device)
    else:
        a = _read_matrix(options.matrix, mesh, options.device)
    if options.rank > min(a.shape):
        fail(f"a matrix of shape {a.shape} has only {min(a.shape)} singular values; lower --rank")
    say(f"a {a.shape[0]} x {a.shape[1]} matrix of {a.nbytes:,} bytes, on {mesh.size()} ranks")

    with sw.comm_log() as log:
        u, s, vt = randomized_svd(a, options.rank)
    say(f"singular values: {' '.join(f'{value:.4g}' for value in s.tolist())}")
    error = float(np.linalg.norm(a - u * s @ vt)) / (float(np.linalg.norm(a)) or 1)
    say(f"relative error at rank {options.rank}: {error:.2e}")
    say(f"rank 0 received {log.bytes_received:,} bytes")


def _read_matrix(path: Path, mesh: sw.ProcessMesh, device: str) -> sw.DistTensor:
    try:
        a = sw.load_npy(path, mesh, [sw.Shard(0)], device=device)
    except sw.ShardwiseError as error:
        fail(str(error))
    if a.ndim != 2 or a.dtype.kind == "c":
        fail(f"{path} holds {a.dtype} of shape {a.shape}; give a real matrix")
    if not np.isfinite(a).all():
        fail(f"{path} holds NaN or infinity; replace or drop those entries")
    return a


if __name__ == "__main__":
    main()
