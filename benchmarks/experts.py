"""The array programs as an expert writes them: mpi4py, ghost rows, and one Numba loop a sweep.

Each takes this rank's blocks. Work arrays are made once, and the returned step reuses them.
"""

import math

import numba
import numpy as np
from mpi4py import MPI

from benchmarks import programs

comm = MPI.COMM_WORLD
loop = numba.njit(cache=True, fastmath=True, error_model="numpy")


def framed(block):
    return np.zeros((len(block) + 2, *block.shape[1:]))


def swap_ghosts(grid, periodic=False):
    above, below = comm.rank - 1, comm.rank + 1
    above, below = (
        r % comm.size if periodic or 0 <= r < comm.size else MPI.PROC_NULL for r in (above, below)
    )
    comm.Sendrecv(grid[1], above, recvbuf=grid[-1], source=below)
    comm.Sendrecv(grid[-2], below, recvbuf=grid[0], source=above)


def total(value):
    value = np.array(value)
    comm.Allreduce(MPI.IN_PLACE, value)
    return value[()]


def relaxation(sweep, count):
    """Sweeps that leave the boundary as it is."""

    def prepare(block):
        grids = [framed(block), framed(block)]
        first, stop = 1 + (comm.rank == 0), len(block) + 1 - (comm.rank == comm.size - 1)

        def step():
            old, new = grids
            old[1:-1], new[1], new[-2] = block, block[0], block[-1]
            for _ in range(count):
                swap_ghosts(old)
                sweep(old, new, first, stop)
                old, new = new, old
            return old[1:-1]

        return step

    return prepare


@loop
def jacobi_sweep(u, v, first, stop):
    for i in range(first, stop):
        v[i, 0], v[i, -1] = u[i, 0], u[i, -1]
        for j in range(u.shape[1] - 2):
            v[i, j + 1] = 0.25 * (u[i + 1, j + 1] + u[i - 1, j + 1] + u[i, j + 2] + u[i, j])


@loop
def heat_sweep(u, v, first, stop):
    for i in range(first, stop):
        v[i, 0], v[i, -1] = u[i, 0], u[i, -1]
        for j in range(1, u.shape[1] - 1):
            v[i, j, 0], v[i, j, -1] = u[i, j, 0], u[i, j, -1]
            up, down, north, south, here = u[i + 1, j], u[i - 1, j], u[i, j + 1], u[i, j - 1], u[i, j]
            for k in range(u.shape[2] - 2):
                around = up[k + 1] + down[k + 1] + north[k + 1] + south[k + 1] + here[k + 2] + here[k]
                v[i, j, k + 1] = here[k + 1] + 0.1 * (around - 6 * here[k + 1])


@numba.njit(inline="always")
def react(u, v, new_u, new_v, i, west, j, east):
    a, b = u[i, j], v[i, j]
    spread_a = u[i - 1, j] + u[i + 1, j] + u[i, west] + u[i, east] - 4 * a
    spread_b = v[i - 1, j] + v[i + 1, j] + v[i, west] + v[i, east] - 4 * b
    new_u[i, j] = a + 0.16 * spread_a - a * b * b + 0.035 * (1 - a)
    new_v[i, j] = b + 0.08 * spread_b + a * b * b - 0.1 * b


@loop
def reaction_sweep(u, v, new_u, new_v):
    n = u.shape[1]
    for i in range(1, len(u) - 1):
        react(u, v, new_u, new_v, i, n - 1, 0, 1)
        for j in range(n - 2):
            react(u, v, new_u, new_v, i, j, j + 1, j + 2)
        react(u, v, new_u, new_v, i, n - 2, n - 1, 0)


def gray_scott(u, v):
    grids = [framed(u) for _ in range(4)]

    def step():
        old, new = grids[:2], grids[2:]
        old[0][1:-1], old[1][1:-1] = u, v
        for _ in range(programs.REACTIONS):
            for grid in old:
                swap_ghosts(grid, periodic=True)
            reaction_sweep(*old, *new)
            old, new = new, old
        return np.add(*old, out=new[0])[1:-1]

    return step


@loop
def poisson_and_dot(p, q):
    dot = 0.0
    for i in range(len(q)):
        for j in range(q.shape[1]):
            q[i, j] = 4 * p[i + 1, j + 1] - p[i + 2, j + 1] - p[i, j + 1] - p[i + 1, j + 2] - p[i + 1, j]
            dot += p[i + 1, j + 1] * q[i, j]
    return dot


@loop
def advance_and_dot(x, r, p, q, alpha):
    dot = 0.0
    for i in range(len(q)):
        for j in range(q.shape[1]):
            x[i, j] += alpha * p[i + 1, j + 1]
            r[i, j] -= alpha * q[i, j]
            dot += r[i, j] * r[i, j]
    return dot


@loop
def turn(p, r, beta):
    for i in range(len(r)):
        for j in range(r.shape[1]):
            p[i + 1, j + 1] = r[i, j] + beta * p[i + 1, j + 1]


def conjugate_gradients(b):
    x, r, q = (np.empty_like(b) for _ in range(3))
    p = np.zeros((len(b) + 2, b.shape[1] + 2))

    def step():
        x[...], r[...], p[1:-1, 1:-1] = 0, b, b
        squared = total(np.vdot(r, r))
        for _ in range(programs.ITERATIONS):
            swap_ghosts(p)
            alpha = squared / total(poisson_and_dot(p, q))
            previous, squared = squared, total(advance_and_dot(x, r, p, q, alpha))
            turn(p, r, squared / previous)
        return x

    return step


def pointwise(kernel):
    def prepare(*blocks):
        out = np.empty_like(blocks[0])
        return lambda: kernel(*blocks, out)

    return prepare


@loop
def distances(lat, lon, out):
    to_phi = math.radians(48.85)
    for i in range(len(out)):
        phi = math.radians(lat[i])
        across = math.sin(math.radians(2.35 - lon[i]) / 2)
        a = math.sin((to_phi - phi) / 2) ** 2 + math.cos(phi) * math.cos(to_phi) * across**2
        out[i] = 2 * 6371.0 * math.asin(math.sqrt(a))
    return out


@loop
def call_prices(price, strike, years, out):
    for i in range(len(out)):
        spread = 0.3 * math.sqrt(years[i])
        d1 = (math.log(price[i] / strike[i]) + (0.02 + 0.3**2 / 2) * years[i]) / spread
        paid = strike[i] * math.exp(-0.02 * years[i]) * math.erfc((spread - d1) * 0.5**0.5)
        out[i] = 0.5 * (price[i] * math.erfc(-d1 * 0.5**0.5) - paid)
    return out


@loop
def cluster_sums(points, centres):
    """The last column counts."""
    sums = np.zeros((len(centres), points.shape[1] + 1))
    for i in range(len(points)):
        nearest, least = 0, 1e300
        for c in range(len(centres)):
            squared = 0.0
            for k in range(points.shape[1]):
                squared += (points[i, k] - centres[c, k]) ** 2
            if squared < least:
                nearest, least = c, squared
        for k in range(points.shape[1]):
            sums[nearest, k] += points[i, k]
        sums[nearest, -1] += 1
    return sums


def k_means(points, first_centres):
    def step():
        centres = first_centres
        for _ in range(programs.ROUNDS):
            sums = total(cluster_sums(points, centres))
            centres = sums[:, :-1] / sums[:, -1:]
        return centres

    return step


@loop
def pulls(own, x, y, z, masses):
    out = np.empty_like(own)
    for i in range(len(own)):
        ax = ay = az = 0.0
        for j in range(len(x)):
            dx, dy, dz = x[j] - own[i, 0], y[j] - own[i, 1], z[j] - own[i, 2]
            squared = dx * dx + dy * dy + dz * dz + 0.01
            weight = masses[j] / (squared * math.sqrt(squared))
            ax, ay, az = ax + weight * dx, ay + weight * dy, az + weight * dz
        out[i, 0], out[i, 1], out[i, 2] = ax, ay, az
    return out


def gravity(positions, masses):
    everyone = np.empty((len(masses), 3))

    def step():
        comm.Allgather(positions, everyone)
        return pulls(positions, *everyone.T.copy(), masses)

    return step


@loop
def accelerate(h, u, v):
    n = h.shape[1]
    for i in range(1, len(h) - 1):
        for j in range(n - 1):
            u[i, j] += 0.01 * v[i, j] - 0.1 * (h[i, j + 1] - h[i, j])
        u[i, n - 1] += 0.01 * v[i, n - 1] - 0.1 * (h[i, 0] - h[i, n - 1])
        for j in range(n):
            v[i, j] -= 0.1 * (h[i + 1, j] - h[i, j]) + 0.01 * u[i, j]


@loop
def flow(h, u, v, new):
    n = h.shape[1]
    for i in range(1, len(h) - 1):
        carried = (u[i, 0] + v[i, 0]) * h[i, 0] - u[i, n - 1] * h[i, n - 1] - v[i - 1, 0] * h[i - 1, 0]
        new[i, 0] = h[i, 0] - 0.1 * carried
        for west in range(n - 1):
            j = west + 1
            carried = (u[i, j] + v[i, j]) * h[i, j] - u[i, west] * h[i, west] - v[i - 1, j] * h[i - 1, j]
            new[i, j] = h[i, j] - 0.1 * carried


def shallow_water(*blocks):
    grids = [framed(blocks[0]) for _ in range(4)]

    def step():
        h, u, v, new = grids
        h[1:-1], u[1:-1], v[1:-1] = blocks
        for _ in range(programs.WAVE_STEPS):
            swap_ghosts(h, periodic=True)
            accelerate(h, u, v)
            swap_ghosts(v, periodic=True)
            flow(h, u, v, new)
            h, new = new, h
        return h[1:-1]

    return step


EXPERTS = {
    programs.jacobi: relaxation(jacobi_sweep, programs.SWEEPS),
    programs.gray_scott: gray_scott,
    programs.conjugate_gradients: conjugate_gradients,
    programs.haversine: pointwise(distances),
    programs.k_means: k_means,
    programs.gravity: gravity,
    programs.heat: relaxation(heat_sweep, programs.HEAT_STEPS),
    programs.shallow_water: shallow_water,
    programs.black_scholes: pointwise(call_prices),
}
