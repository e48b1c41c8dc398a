import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.backend import buffers
from shardwise.kernels.reference.contraction import contract
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

EQUATIONS = [
    ("bsd,dthe->tbhse", (2, 3, 4), (4, 3, 2, 2)),
    ("bhse,hed->bsd", (2, 3, 4, 2), (3, 2, 5)),
    ("ij,jk", (3, 0), (0, 2)),
    ("ba,Ca", (3, 4), (2, 4)),
    ("...ij,...jk->...ik", (2, 1, 3, 4), (5, 4, 2)),
    ("i...,i...", (3, 2), (3, 2)),
    ("ij,ij->j", (3, 4), (1, 4)),
    ("ij,kl->ki", (3, 4), (2, 5)),
    ("i,j->ji", (3,), (5,)),
    (",ij->ji", (), (3, 2)),
    ("ii", (5, 5)),
    ("iji,j->i", (3, 2, 3), (2,)),
    ("iii->i", (3, 3, 3)),
    ("ijk->ki", (3, 2, 4)),
    ("ij,jk,kl,l->i", (3, 4), (4, 5), (5, 2), (2,)),
    ("i,i,i->", (5,), (5,), (5,)),
]


def some_layout(rng, mesh, ndim):
    layouts = list(all_layouts(mesh, ndim))
    return layouts[rng.integers(len(layouts))]


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("case", EQUATIONS, ids=lambda case: case[0])
def test_value_and_gradient(case):
    equation, *shapes = case
    arrays = [sample(shape, seed=seed) for seed, shape in enumerate(shapes)]
    expected, rng = np.einsum(equation, *arrays), np.random.default_rng(0)
    weights = sample(expected.shape, seed=9)
    for mesh in world_meshes() * 2:
        tensors = [distribute(a, some_layout(rng, mesh, a.ndim), requires_grad=True) for a in arrays]
        result = np.einsum(equation, *tensors)
        (result * weights).sum().backward()
        assert_same(result, expected)
        for index, tensor in enumerate(tensors):
            # The result is linear in each operand, so this is exact in any direction.
            direction = sample(tensor.shape, seed=7)
            along = np.einsum(equation, *arrays[:index], direction, *arrays[index + 1 :])
            assert np.vdot(tensor.grad.numpy(), direction) == pytest.approx(np.vdot(along, weights))


def test_kernel_on_random_equations_and_memory_orders():
    rng = np.random.default_rng(0)
    for _ in range(400):
        sizes = dict(zip("abcdef", rng.choice([0, 1, 2, 3, 3, 4, 4, 5], 6), strict=True))
        places = {letter: rng.choice(["xy", "xo", "yo", "xyo", ""]) for letter in sizes}
        terms = ["".join(rng.permutation([k for k in sizes if side in places[k]])) for side in "xyo"]
        arrays = []
        for term in terms[:2]:
            order = rng.permutation(len(term))
            stored = sample([sizes[term[axis]] for axis in order], rng.choice(["f4", "f8", "i1", "c16"]))
            arrays.append(stored.transpose(np.argsort(order)))
        equation = "{},{}->{}".format(*terms)
        actual, expected = contract(*arrays, equation=equation), np.einsum(equation, *arrays)
        np.testing.assert_allclose(actual, expected, atol=1e-3, strict=True, err_msg=equation)


def test_projections_copy_nothing(monkeypatch):
    x, w, heads = sample((2, 3, 4)), sample((4, 3, 2, 5)), sample((2, 3, 2, 5)).transpose(0, 2, 1, 3)
    monkeypatch.delattr(buffers, "copy")
    qkv = contract(x, w, equation="bsd,dthe->tbhse")
    assert contract(qkv, w, equation="tbhse,dthe->bsd").flags.c_contiguous
    assert contract(x, qkv, equation="bsd,tbhse->dthe").flags.c_contiguous
    assert contract(heads, sample((2, 5, 4)), equation="bhse,hed->bsd").flags.c_contiguous


@pytest.mark.ranks(2)
def test_heads_shard_without_traffic(mesh):
    x = sw.shard_tensor(sample((2, 3, 4)), mesh)
    w = sw.shard_tensor(sample((4, 3, 2, 5)), mesh, [Shard(2)])
    w_out = sw.shard_tensor(sample((2, 5, 4)), mesh, [Shard(0)])
    with sw.no_implicit_comm():
        qkv = sw.einsum("bsd,dthe->tbhse", x, w)
        out = sw.einsum("tbhse,hed->bsd", qkv, w_out)
    assert (list(qkv.placements), list(out.placements)) == ([Shard(2)], [sw.Partial()])


@pytest.mark.ranks(3)
@pytest.mark.parametrize(
    "function",
    [
        lambda a, b: np.dot(a, b.T),
        lambda a, b: np.dot(a.reshape(2, 2, 3), b.reshape(2, 3, 2)),
        lambda a, b: np.dot(a, 2.5),
        lambda a, b: np.dot(a[0], [1, 2, 3]),
        np.inner,
        np.outer,
        np.vdot,
        np.vecdot,
        np.tensordot,
        lambda a, b: np.vdot(a, b.T),
        lambda a, b: np.linalg.vecdot(a, b, axis=0),
        lambda a, b: np.tensordot(a, b, 0),
        lambda a, b: np.tensordot(a, b, (0, -2)),
        lambda a, b: np.einsum(a, [0, 1], b, [0, 2], [2, 1]),
        lambda a, b: np.einsum(a, [..., 1], b, [..., 1]),
        lambda a, b: np.einsum("ij,ik,->j", a, b, 2),
        lambda a, b: np.einsum("ij,kj", a, b, dtype=complex),
        lambda a, b: np.einsum("ij->", a),
        lambda a, b: np.diagonal(a, -1) + np.trace(b, 1),
        lambda a, b: np.diagonal(a, 7),
        lambda a, b: np.diag(np.diag(a), -2),
    ],
)
@pytest.mark.parametrize("dtype", [bool, np.int8, np.complex64])
def test_numpy_spellings_and_dtypes(mesh, function, dtype):
    a, b = sample((4, 3), dtype), sample((4, 3), dtype, seed=1)
    actual = function(sw.shard_tensor(a, mesh, [Shard(0)]), sw.shard_tensor(b, mesh, [Shard(1)]))
    assert_same(actual, function(a, b))


@pytest.mark.parametrize(
    "equation", ["ij,jk->ii", "ij,jk->z", "ij", "i,jk", "ij,ij", "ii,jk", "i.j,jk", "i1,jk", "...,jk->k"]
)
def test_bad_equations(equation):
    x = sw.shard_tensor(np.ones((2, 3)), sw.init_mesh())
    with pytest.raises(ValueError, match="einsum") as caught:
        sw.einsum(equation, x, np.ones((3, 4)))
    assert isinstance(caught.value, sw.ShardwiseError)


def test_dot_does_not_broadcast():
    with pytest.raises(ValueError, match="do not match"):
        np.dot(sw.ones((2, 1), sw.init_mesh()), np.ones((3, 4)))
