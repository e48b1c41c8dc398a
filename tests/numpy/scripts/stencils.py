import numpy as np

n = 26
u = np.zeros((n, n))
u[0, :] = 100.0
inner = u[1:-1, 1:-1]
dt = np.abs(u).max() / 500
t = dt
for _ in range(4):
    inner += dt * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * inner)
    t += dt
print(f"{t:.3f} {dt}", u[2, 5], u.sum())

# Maxwell's equations on a staggered grid.
ex, ey, hz = (np.fromfunction(lambda i, j, k=k: i * (j + k) / n, (n, n + 3)) for k in (1, 2, 3))
for step, source in enumerate(np.linspace(0, 1, 3)):
    ey[0, :] = source
    ey[1:, :] -= 0.5 * (hz[1:, :] - hz[:-1, :])
    ex[:, 1:] -= 0.5 * (hz[:, 1:] - hz[:, :-1])
    hz[:-1, :-1] -= 0.7 * (ex[:-1, 1:] - ex[:-1, :-1] + ey[1:, :-1] - ey[:-1, :-1])
    print(step, np.linalg.norm(hz))

# Waves, with the buffers swapped.
x = np.linspace(-1, 1, 200)
old, now, new = np.exp(-40 * x**2), np.exp(-40 * x**2), np.empty_like(x)
for _ in range(3):
    np.subtract(2 * now[1:-1], old[1:-1], out=new[1:-1])
    new[1:-1] += 0.25 * np.diff(now, 2)
    new[[0, -1]] = 0
    old, now, new = now, new, old
print(now[95:100], now.argmax())

life = np.random.default_rng(1).random((30, 20)) < 0.3
for _ in range(2):
    around = sum(np.roll(life, (i, j), (0, 1)) for i in (-1, 0, 1) for j in (-1, 0, 1) if i or j)
    life = (around == 3) | (life & (around == 2))
print(np.count_nonzero(life), life[:3, :8].astype(int))

# The Mandelbrot set.
xs, ys = np.linspace(-2, 1, 30, dtype=np.float32), np.linspace(-1, 1, 24, dtype=np.float32)
c = xs + ys[:, None] * 1j
z, count = np.zeros(c.shape, np.complex64), np.zeros(c.shape, dtype=np.int64)
for i in range(4):
    inside = np.less(abs(z), 2)
    count[inside] = i
    z[inside] = z[inside] ** 2 + c[inside]
print(np.bincount(count.ravel()), c.dtype)

k = np.fft.fftfreq(n, 1 / n)
kx, ky = np.meshgrid(k, k, indexing="ij")
squared = kx**2 + ky**2
squared[0, 0] = 1
print(np.fft.ifft2(np.fft.fft2(u) / squared).real[:2, :3].round(6))
