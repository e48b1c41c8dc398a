"""Flow in a square cavity whose lid slides, by stream function and vorticity. It saves a picture.

    shardwise run -n 4 --rank0-stdout -m shardwise.examples.cavity_flow [--size 385] [--output cavity.png]

This is a plain NumPy script but for its import. The grid is split by rows, and turned for the transforms.
"""

import argparse
import os
import struct
import zlib
from collections.abc import Sequence
from pathlib import Path

import shardwise.numpy as np

PICTURE_SIDE = 400


def neighbours(field: np.ndarray) -> tuple[np.ndarray, ...]:
    """Views of the interior, shifted north, south, east and west."""
    return field[2:, 1:-1], field[:-2, 1:-1], field[1:-1, 2:], field[1:-1, :-2]


def sine_transform(a: np.ndarray) -> np.ndarray:
    """Along the last axis. Applied twice, it multiplies by (n + 1) / 2."""
    n = a.shape[-1]
    return -np.fft.rfft(np.pad(a, ((0, 0), (1, n + 1))))[:, 1 : n + 1].imag


def simulate(size: int, reynolds: float, steps: int) -> tuple[np.ndarray, np.ndarray, float]:
    """The stream function and the vorticity after some steps from rest, and the time reached."""
    h, viscosity = 1 / (size - 1), 1 / reynolds
    dt = min(0.2 * h**2 / viscosity, 2 * viscosity)
    stream, vorticity = np.zeros((size, size)), np.zeros((size, size))
    psi, omega = stream[1:-1, 1:-1], vorticity[1:-1, 1:-1]
    psi_n, psi_s, psi_e, psi_w = neighbours(stream)
    north, south, east, west = neighbours(vorticity)
    waves = (2 * np.sin(np.arange(1, size - 1) * np.pi * h / 2) / h) ** 2
    inverse_laplacian = 4 * h**2 / (waves[:, None] + waves)

    for step in range(1, steps + 1):
        # The walls make the vorticity that keeps the fluid from slipping.
        vorticity[0], vorticity[-1] = -2 * stream[1] / h**2, -2 * stream[-2] / h**2 - 2 / h
        vorticity[:, 0], vorticity[:, -1] = -2 * stream[:, 1] / h**2, -2 * stream[:, -2] / h**2
        carried = ((psi_n - psi_s) * (east - west) - (psi_e - psi_w) * (north - south)) / 4
        omega += dt / h**2 * (viscosity * (north + south + east + west - 4 * omega) - carried)
        spectrum = sine_transform(sine_transform(omega).T) * inverse_laplacian
        psi[...] = sine_transform(sine_transform(spectrum).T)
        if step % 100 == 0:
            print(f"step {step} of {steps}: kinetic energy {(psi * omega).sum() * h**2 / 2:.5f}", flush=True)
    return stream, vorticity, steps * dt


def picture(stream: np.ndarray) -> bytes:
    """A PNG image whose bands of colour follow the streamlines."""
    step = -(-len(stream) // PICTURE_SIDE)
    strength = np.abs(stream[::-step, ::step])
    level = np.floor(16 * np.sqrt(strength / strength.max()))[..., None] / 16
    pixels = ((1 - level) * [240, 245, 250] + level * [10, 50, 130]).astype(np.uint8)
    height, width, _ = pixels.shape
    rows = np.pad(pixels.reshape(height, -1), ((0, 0), (1, 0)))

    def chunk(content: bytes) -> bytes:
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = chunk(b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0))
    return b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT" + zlib.compress(rows.tobytes())) + chunk(b"IEND")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--size", type=int, default=385, help="grid points along each side")
    parser.add_argument("--reynolds", type=float, default=1000)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--output", type=Path, default=Path("cavity.png"))
    options = parser.parse_args(arguments)
    if options.size < 4 or options.steps < 1 or not options.reynolds > 0:
        parser.error("--size is at least 4, and --steps and --reynolds are above 0")
    if not os.access(options.output.parent, os.W_OK):
        parser.error(f"cannot write to the folder {options.output.parent}")

    stream, vorticity, time = simulate(options.size, options.reynolds, options.steps)
    row, column = np.unravel_index(stream.argmin(), stream.shape)
    x, y = column / (options.size - 1), row / (options.size - 1)
    print(f"time {time:.3f}: the vortex is at ({x:.3f}, {y:.3f})")
    print(
        f"there the stream function is {stream[row, column]:.4f}, the vorticity {vorticity[row, column]:.3f}"
    )
    np.frombuffer(picture(stream), np.uint8).tofile(options.output)
    print(f"saved {options.output}")


if __name__ == "__main__":
    main()
