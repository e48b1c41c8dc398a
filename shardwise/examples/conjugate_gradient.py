"""Solve Poisson's equation on the unit square by conjugate gradients, with the grid split by rows.

    shardwise run -n 4 -m shardwise.examples.conjugate_gradient --size 512

`laplacian` and `solve` are plain NumPy, and run unchanged on ordinary arrays. On a sharded
grid, an iteration exchanges one row with each neighbour and reduces two numbers.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import numpy as np

import shardwise as sw
from shardwise.examples.common import add_device_option, fail, positive, say

TOLERANCE = 1e-8


def laplacian(u: Any) -> Any:
    """The five-point stencil for a grid spacing of 1, with zeros beyond the edges."""
    padded = np.pad(u, 1)
    return padded[2:, 1:-1] + padded[:-2, 1:-1] + padded[1:-1, 2:] + padded[1:-1, :-2] - 4 * u


@sw.compile
def solve(
    source: Any, *, tolerance: float = TOLERANCE, max_iterations: int = 10_000
) -> tuple[Any, list[float]]:
    """The u for which -laplacian(u) = source, and the residual's norm before and after each iteration."""
    u, residual, direction = np.zeros_like(source), source, source
    squared = float(np.vdot(residual, residual))
    norms = [squared**0.5]
    while len(norms) <= max_iterations and norms[-1] > tolerance * norms[0]:
        product = -laplacian(direction)
        step = squared / np.vdot(direction, product)
        u = u + step * direction
        residual = residual - step * product
        previous, squared = squared, float(np.vdot(residual, residual))
        direction = residual + squared / previous * direction
        norms.append(squared**0.5)
    return u, norms


def known_problem(x: Any, y: Any) -> tuple[Any, Any]:
    """At these coordinates, a function that is zero on the unit square's edges, and its Laplacian."""
    across, along = x * (1 - x) * np.exp(x), np.sin(np.pi * y) * y
    across_curvature = -x * (x + 3) * np.exp(x)
    along_curvature = 2 * np.pi * np.cos(np.pi * y) - np.pi**2 * along
    return np.outer(across, along), np.outer(across_curvature, along) + np.outer(across, along_curvature)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--size", type=positive, default=256, help="grid points along each side")
    parser.add_argument("--max-iterations", type=positive, default=10_000)
    add_device_option(parser)
    options = parser.parse_args(arguments)

    mesh, size, spacing = sw.init_mesh(), options.size, 1 / (options.size + 1)
    x = sw.arange(1, size + 1, mesh, [sw.Shard(0)], device=options.device) * spacing
    exact, curvature = known_problem(x, x.reshard([sw.Replicate()]))
    say(f"Poisson's equation on a {size} x {size} grid, on {mesh.size()} ranks")

    u, norms = solve(-(spacing**2) * curvature, max_iterations=options.max_iterations)
    say(f"{len(norms) - 1} iterations, relative residual {norms[-1] / norms[0]:.1e}")
    if norms[-1] > TOLERANCE * norms[0]:
        fail(f"the residual is still above {TOLERANCE}; raise --max-iterations")
    say(f"largest error against the exact solution: {float(np.abs(u - exact).max()):.2e}")


if __name__ == "__main__":
    main()
