import numpy as np
import pytest

import shardwise as sw

pytestmark = pytest.mark.ranks(3)


@pytest.mark.parametrize(
    ("name", "arguments", "options"),
    [
        ("arange", (0,), {}),
        ("arange", (5, 2), {}),
        ("arange", (10, -7, -3), {}),
        ("arange", (2**60, 2**60 + 5), {}),
        ("arange", (0.1, 9.7, 0.13), {}),
        ("arange", (0.1, 9.7, 0.13), {"dtype": "f4"}),
        ("arange", (0, 5, 0.5), {"dtype": int}),
        ("arange", (9, 0, -2), {"dtype": "u1"}),
        ("arange", (3000,), {"dtype": "f2"}),
        ("arange", (2,), {"dtype": bool}),
        ("arange", (4,), {"dtype": complex}),
        ("arange", (np.float32(4),), {}),
        ("linspace", (0, 1), {}),
        ("linspace", (0.1, 9.7, 31), {"endpoint": False}),
        ("linspace", (0.1, 9.7, 31), {"dtype": "f4"}),
        ("linspace", (np.float32(0.1), 9.7, 31), {}),
        ("linspace", (-5, 5, 7), {"dtype": int}),
        ("linspace", (1j, 5, 7), {}),
        ("linspace", (2, 3, 1), {}),
        ("linspace", (2, 3, 0), {}),
        ("eye", (4,), {}),
        ("eye", (5, 7, 3), {"dtype": bool}),
        ("eye", (5,), {"k": -9}),
        ("full", ((4, 2), np.nan), {}),
        ("full", (4, 2.7), {"dtype": int}),
    ],
)
def test_bit_for_bit_as_numpy(mesh, name, arguments, options):
    x, expected = (
        getattr(sw, name)(*arguments, mesh, [sw.Shard(0)], **options),
        getattr(np, name)(*arguments, **options),
    )
    np.testing.assert_array_equal(x.numpy(), expected, strict=True)


def test_like_forms_keep_the_shards(mesh):
    x = sw.ones((4, 5), mesh, [sw.Shard(1)])
    assert np.zeros_like(x).placements == np.empty_like(x, shape=(2, 9)).placements == x.placements
    assert np.ones_like(x.sum(1)).placements == (sw.Replicate(),)


@pytest.mark.parametrize(
    "call",
    [
        lambda mesh: sw.arange(5),
        lambda mesh: sw.arange(0, 5, 0, mesh),
        lambda mesh: sw.arange(0, np.inf, mesh),
        lambda mesh: sw.linspace(0, mesh),
        lambda mesh: sw.linspace(0, 1, -2, mesh),
        lambda mesh: sw.linspace(0, 1, mesh, retstep=True),
        lambda mesh: sw.eye(3, 3, 0.5, mesh),
        lambda mesh: sw.full(3, 300, mesh, dtype="u1"),
        lambda mesh: sw.full(3, [1, 2], mesh),
        lambda mesh: sw.full(3, "a", mesh),
    ],
)
def test_bad_calls(mesh, call):
    with pytest.raises(sw.ShardwiseError):
        call(mesh)
