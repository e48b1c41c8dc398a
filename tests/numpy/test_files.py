import io
import warnings

import numpy as np
import pytest

import shardwise as sw
import shardwise.numpy as snp
from tests.support import assert_same, sample

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.ranks(3)]
VALUES = sample((50, 4))


@pytest.fixture
def a(split_from):
    split_from(1024)
    return snp.array(VALUES)


def test_save_and_load_move_nothing(a, tmp_path):
    snp.save(tmp_path / "a", a)
    with sw.comm_log() as log:
        loaded = snp.load(tmp_path / "a.npy")
    assert not log.events and loaded.placements == [sw.Shard(0)]
    assert_same(loaded, VALUES)
    for small in (snp.arange(3), ["x", "y"], a.sum()):
        snp.save(tmp_path / "b.npy", small)
        assert snp.load(tmp_path / "b.npy").tolist() == np.asarray(small).tolist()
    snp.savez(tmp_path / "c", a.T, n=3)
    with snp.load(tmp_path / "c.npz") as archive:
        assert archive["n"] == 3 and archive["arr_0"].placements == [sw.Shard(1)]
        assert_same(archive["arr_0"], VALUES.T)


def test_text_is_written_once(a, tmp_path):
    expected, private = io.StringIO(), io.StringIO()
    np.savetxt(expected, VALUES, "%.3f", header="h")
    snp.savetxt(private, a[:20], "%.3f", header="h")
    snp.savetxt(private, a[20:], "%.3f")
    snp.savetxt(tmp_path / "a.txt", a, "%.3f", header="h")
    with open(tmp_path / "b.txt", "a") as file:
        snp.savetxt(file, a, "%.3f", header="h")
    texts = {(tmp_path / name).read_text() for name in ("a.txt", "b.txt")}
    assert texts == {expected.getvalue()} == {private.getvalue()}
    assert_same(snp.loadtxt(tmp_path / "a.txt"), VALUES.round(3))


def test_every_rank_hears_of_a_failure(a, tmp_path):
    with pytest.raises(FileNotFoundError, match="missing"):
        snp.savetxt(tmp_path / "missing" / "a.txt", a)
    with pytest.raises(FileNotFoundError):
        snp.load(tmp_path / "missing.npy")


def test_paths_that_differ_are_each_written(a, tmp_path):
    mine = tmp_path / f"{sw.rank()}.npy"
    snp.save(mine, a.local)
    assert (np.load(mine) == a.local).all()
    with warnings.catch_warnings(action="ignore", category=sw.FallbackWarning):
        snp.save(mine, a)
    assert_same(snp.load(mine), VALUES)
