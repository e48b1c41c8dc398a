"""Array programs as anyone would write them. They run on NumPy's arrays and on DistTensors."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtr

SWEEPS, REACTIONS, ITERATIONS, ROUNDS, HEAT_STEPS, WAVE_STEPS = 10, 5, 10, 2, 5, 5


def jacobi(u):
    v = u.copy()
    for _ in range(SWEEPS):
        v[1:-1, 1:-1] = 0.25 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2])
        u = v.copy()
    return u


def gray_scott(u, v, xp=np):
    def laplacian(z):
        return xp.roll(z, 1, 0) + xp.roll(z, -1, 0) + xp.roll(z, 1, 1) + xp.roll(z, -1, 1) - 4 * z

    for _ in range(REACTIONS):
        reaction = u * v * v
        u, v = (
            u + 0.16 * laplacian(u) - reaction + 0.035 * (1 - u),
            v + 0.08 * laplacian(v) + reaction - 0.1 * v,
        )
    return u + v


def conjugate_gradients(b, xp=np):
    def poisson(p):
        q = xp.pad(p, 1)
        return 4 * p - q[2:, 1:-1] - q[:-2, 1:-1] - q[1:-1, 2:] - q[1:-1, :-2]

    x, r, p = xp.zeros_like(b), b, b
    squared = (r * r).sum()
    for _ in range(ITERATIONS):
        q = poisson(p)
        alpha = squared / (p * q).sum()
        x, r = x + alpha * p, r - alpha * q
        previous, squared = squared, (r * r).sum()
        p = r + squared / previous * p
    return x


def haversine(lat, lon, xp=np):
    phi, to_phi = xp.radians(lat), np.radians(48.85)
    a = (
        xp.sin((to_phi - phi) / 2) ** 2
        + xp.cos(phi) * np.cos(to_phi) * xp.sin(xp.radians(2.35 - lon) / 2) ** 2
    )
    return 2 * 6371.0 * xp.arcsin(xp.sqrt(a))


def k_means(points, centres, xp=np):
    for _ in range(ROUNDS):
        labels = ((points[:, None, :] - centres[None, :, :]) ** 2).sum(axis=2).argmin(axis=1)
        members = labels[:, None] == xp.arange(len(centres))
        centres = (members[:, :, None] * points[:, None, :]).sum(axis=0) / members.sum(axis=0)[:, None]
    return centres


def gravity(positions, masses, xp=np):
    offsets = positions[None, :, :] - positions[:, None, :]
    inverse_cubes = ((offsets**2).sum(axis=2) + 0.01) ** -1.5
    return (offsets * (masses[None, :] * inverse_cubes)[:, :, None]).sum(axis=1)


def laplacian_3d(u):
    return (
        u[2:, 1:-1, 1:-1]
        + u[:-2, 1:-1, 1:-1]
        + u[1:-1, 2:, 1:-1]
        + u[1:-1, :-2, 1:-1]
        + u[1:-1, 1:-1, 2:]
        + u[1:-1, 1:-1, :-2]
        - 6 * u[1:-1, 1:-1, 1:-1]
    )


def heat(u):
    u = u.copy()
    for _ in range(HEAT_STEPS):
        u[1:-1, 1:-1, 1:-1] += 0.1 * laplacian_3d(u)
    return u


def shallow_water(h, u, v, xp=np):
    """Forward-backward steps on a periodic staggered grid."""
    for _ in range(WAVE_STEPS):
        u = u - 0.1 * (xp.roll(h, -1, 1) - h) + 0.01 * v
        v = v - 0.1 * (xp.roll(h, -1, 0) - h) - 0.01 * u
        east, north = u * h, v * h
        h = h - 0.1 * (east - xp.roll(east, 1, 1) + north - xp.roll(north, 1, 0))
    return h


def black_scholes(price, strike, years, xp=np, cdf=ndtr):
    rate, volatility = 0.02, 0.3
    spread = volatility * xp.sqrt(years)
    d1 = (xp.log(price / strike) + (rate + volatility**2 / 2) * years) / spread
    return price * cdf(d1) - strike * xp.exp(-rate * years) * cdf(d1 - spread)


class Program(NamedTuple):
    function: Callable[..., Any]
    shapes: tuple[tuple[int, ...], ...]
    split: tuple[bool, ...]
    """Whether each input is split by rows, or whole on each rank."""
    bounds: tuple[float, float] = (0.5, 1.5)
    mesh_dims: int = 1

    def scaled(self, factor: int) -> "Program":
        """With so many times the rows."""
        pairs = zip(self.shapes, self.split, strict=True)
        same = self.function is gravity
        return self._replace(shapes=tuple((s[0] * factor, *s[1:]) if cut or same else s for s, cut in pairs))

    def rows(self, number: int, part: slice = slice(None)) -> np.ndarray:
        """Of an input, without making the others."""
        shape = self.shapes[number]
        rows, width = range(shape[0])[part], int(np.prod(shape[1:]))
        bits = np.random.PCG64(number).advance(rows.start * width)
        return np.random.Generator(bits).uniform(*self.bounds, (len(rows), *shape[1:]))


def _split(function: Callable[..., Any], *shapes: tuple[int, ...], **options: Any) -> Program:
    return Program(function, shapes, (True,) * len(shapes), **options)


PROGRAMS = {
    "Jacobi": _split(jacobi, (2048, 2048)),
    "Gray-Scott": _split(gray_scott, (1024, 2048), (1024, 2048), bounds=(0.2, 0.4)),
    "conjugate gradients 1024²": _split(conjugate_gradients, (1024, 1024)),
    "conjugate gradients 192²": _split(conjugate_gradients, (192, 192)),
    "haversine": _split(haversine, (4_000_000,), (4_000_000,), bounds=(-80, 80)),
    "k-means": Program(k_means, ((100_000, 16), (12, 16)), (True, False)),
    "gravity": Program(gravity, ((2000, 3), (2000,)), (True, False)),
    "3-D heat": _split(heat, (160, 160, 160), mesh_dims=2),
    "shallow water": _split(shallow_water, *[(1024, 2048)] * 3, bounds=(0.9, 1.1)),
    "Black-Scholes": _split(black_scholes, *[(4_000_000,)] * 3),
}
