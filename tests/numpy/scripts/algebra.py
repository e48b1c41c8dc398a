import numpy as np

np.random.seed(42)
n = 24
a = np.random.rand(n, n)
a = a @ a.T + n * np.eye(n)
b = np.random.randn(n)

x, r = np.zeros(n), b.copy()
p, rho = r.copy(), r @ r
for _ in range(4):
    q = a @ p
    alpha = rho / np.dot(p, q)
    x += alpha * p
    r -= alpha * q
    rho, before = r.dot(r), rho
    p = r + rho / before * p
print(x[:4], np.sqrt(rho), np.allclose(np.linalg.solve(a, b), x, atol=1e-2))

# Cholesky and Gram-Schmidt, column by column.
low = a[:12, :12].copy()
for j in range(3):
    low[j, j] = np.sqrt(low[j, j] - np.dot(low[j, :j], low[j, :j]))
    low[j + 1 :, j] = (low[j + 1 :, j] - low[j + 1 :, :j] @ low[j, :j]) / low[j, j]
print(np.tril(low)[:4, :3])
basis, upper = a.copy(), np.zeros((3, 3))
for k in range(3):
    column = basis[:, k]
    upper[:k, k] = basis[:, :k].T @ column
    column -= basis[:, :k] @ upper[:k, k]
    upper[k, k] = np.linalg.norm(column)
    column /= upper[k, k]
print(upper)

path = np.fromfunction(lambda i, j: i * j % 7 + 1, (n, n), dtype=np.int32)
for k in range(3):
    path[:] = np.minimum(path[:], np.add.outer(path[:, k], path[k, :]))
print(path.sum(), path.dtype, np.trace(path))

# Bodies that attract each other.
position, mass = np.random.uniform(-1, 1, (20, 3)), np.full((20, 1), 0.5)
px, py = position[:, 0:1], position[:, 1:2]
dx, dy = px.T - px, py.T - py
inverse = dx**2 + dy**2
inverse[inverse > 0] = inverse[inverse > 0] ** -1.5
force = np.hstack(((dx * inverse) @ mass, (dy * inverse) @ mass))
print(force[:2], np.sum(np.triu(-(mass * mass.T) * inverse, 1)))

np.fill_diagonal(a, 0)
a.flat[:: n + 1] += 2
a[[0, 1]] = a[[1, 0]]
a += np.outer(b, b)
values, vectors = np.linalg.eigh(a + a.T)
print(values[-1], np.einsum("ii", a), np.diag(a)[:3], np.linalg.slogdet(a))
