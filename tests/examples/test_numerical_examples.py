import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.examples import conjugate_gradient, randomized_svd
from tests.io.test_checkpoints import on_first_rank
from tests.support import assert_same, sample, world_meshes

pytestmark = pytest.mark.filterwarnings("error")


def test_solve_on_plain_arrays_matches_a_direct_solver():
    source, second = sample((5, 5)), 2 * np.eye(5) - np.eye(5, k=1) - np.eye(5, k=-1)
    expected = np.linalg.solve(np.kron(second, np.eye(5)) + np.kron(np.eye(5), second), source.ravel())
    np.testing.assert_allclose(conjugate_gradient.solve(source)[0].ravel(), expected, atol=1e-7)
    assert not conjugate_gradient.solve(0 * source)[0].any()


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("shape", [(11, 7), (2, 5)])
def test_solve_sharded(shape):
    source = sample(shape)
    for mesh in world_meshes():
        sharded = sw.shard_tensor(source, mesh, [Shard(axis) for axis in range(mesh.ndim)])
        u, _ = conjugate_gradient.solve(sharded)
        assert u.dist_attr is sharded.dist_attr
        assert_same(u, conjugate_gradient.solve(source)[0], 1e-7)
        assert_same(sharded, source)


@pytest.mark.ranks(3)
def test_an_iteration_moves_two_rows_and_two_numbers(mesh):
    source = sw.shard_tensor(sample((60, 50)), mesh, [Shard(0)])
    with sw.comm_log() as log:
        conjugate_gradient.solve(source, max_iterations=10)
    assert log.counts["all_reduce"] == 1 + 2 * 10
    neighbours = 2 if sw.rank() == 1 else 1
    assert sum(e.bytes_received for e in log.events if e.kind != "all_reduce") == 10 * neighbours * 50 * 8


@pytest.mark.ranks(2)
def test_the_error_falls_with_the_square_of_the_spacing(capsys):
    for size in ("15", "31"):
        conjugate_gradient.main(["--size", size])
    errors = [float(line.split()[-1]) for line in capsys.readouterr().out.splitlines() if "error" in line]
    assert errors[0] / errors[1] == pytest.approx(4, rel=0.05) if sw.rank() == 0 else not errors
    with pytest.raises(SystemExit, match="--max-iterations"):
        conjugate_gradient.main(["--size", "15", "--max-iterations", "2"])


@pytest.mark.ranks(3)
def test_randomized_svd_sharded_and_plain(mesh):
    a = randomized_svd.decaying_matrix(200, 30, mesh)
    factors = randomized_svd.randomized_svd(a, 4)
    assert list(factors[0].placements) == [Shard(0)]
    for actual, expected in zip(factors, randomized_svd.randomized_svd(a.numpy(), 4), strict=True):
        assert_same(abs(actual), abs(expected), 1e-8)
    assert_same(factors[1], np.linalg.svd(a.numpy()).S[:4])


@pytest.mark.ranks(3)
def test_its_traffic_does_not_grow_with_the_rows(mesh):
    received = set()
    for rows in (200, 2000):
        a = randomized_svd.decaying_matrix(rows, 30, mesh)
        with sw.comm_log() as log:
            randomized_svd.randomized_svd(a, 4)
        received.add(log.bytes_received)
    assert len(received) == 1


@pytest.mark.ranks(2)
def test_a_matrix_from_a_file(tmp_path, capsys):
    def run(array, *options):
        on_first_rank(lambda: np.save(tmp_path / "a.npy", array))
        randomized_svd.main(["--matrix", str(tmp_path / "a.npy"), *options])

    run(np.eye(6, 3, dtype=int) * [1, 5, 3], "--rank", "2")
    assert ("singular values: 5 3\n" in capsys.readouterr().out) == (sw.rank() == 0)
    for array, message in [(np.eye(3), "lower --rank"), (np.ones(3), "real matrix"), ([[np.nan]], "NaN")]:
        with pytest.raises(SystemExit, match=message):
            run(array)
