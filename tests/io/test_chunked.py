"""Zarr, HDF5 and netCDF: a rank reads only its part, and a chunk has one writer."""

import itertools
import os
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from shardwise import Shard
from shardwise.io import FileError, save_hdf5, save_zarr
from tests.io.test_checkpoints import on_first_rank
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes


@pytest.fixture(params=["zarr", "h5py"])
def library(request):
    return pytest.importorskip(request.param)


def save(library, path, x, **options):
    """Returns the stored array, open for reading."""
    if library.__name__ == "zarr":
        save_zarr(path, x, **options)
        return library.open_array(path, mode="r")
    save_hdf5(path, {"group/x": x}, **options)
    return library.File(path)["group/x"]


def record(monkeypatch, library, method):
    kind, seen = library.Array if library.__name__ == "zarr" else library.Dataset, []
    plain = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda self, at, *rest: seen.append(at) or plain(self, at, *rest))
    return seen


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize(("shape", "chunks"), [((13, 7), (4, 3)), ((2, 3), (2, 3)), ((9,), (1,))])
def test_a_chunk_has_one_writer_in_any_layout(tmp_path, monkeypatch, library, shape, chunks):
    array, writes = sample(shape, np.int32), record(monkeypatch, library, "__setitem__")
    meshes = [*world_meshes(), sw.ProcessMesh([3, 1])]
    layouts = [layout for mesh in meshes for layout in all_layouts(mesh, len(shape))]
    for index, layout in enumerate(layouts[:: len(shape)]):
        stored = save(library, tmp_path / str(index), distribute(array, layout), chunks=chunks)
        touched = np.zeros([-(-n // chunk) for n, chunk in zip(shape, chunks, strict=True)], int)
        while writes:
            cuts = zip(writes.pop(), chunks, strict=True)
            touched[tuple(slice(cut.start // n, -(-cut.stop // n)) for cut, n in cuts)] += 1
        writers = sw.from_local(touched, sw.init_mesh(), [sw.Partial()], shape=touched.shape)
        np.testing.assert_array_equal(writers.numpy(), 1)
        np.testing.assert_array_equal(stored[...], array, strict=True)


@pytest.mark.ranks(3)
def test_there_and_back_reading_only_a_ranks_part(tmp_path, mesh, monkeypatch, library):
    array = sample((11, 7), np.float32)
    with sw.comm_log() as log:
        stored = save(library, tmp_path / "x", sw.shard_tensor(array, mesh, [Shard(0)]), chunks=(3, 7))
    assert sum(event.bytes_received for event in log.events) < 3 * array[0].nbytes
    reads = record(monkeypatch, library, "__getitem__")
    for where, axis in itertools.product((mesh, sw.ProcessMesh([2, 0])), (0, 1)):
        reads.clear()
        x = sw.shard_tensor(stored, where, [Shard(axis)])
        assert sum(array[at].size for at in reads) == (0 if x.local is None else x.local.size)
        assert_same(x, array)


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_odd_shapes_and_dtypes_with_the_librarys_own_chunks(tmp_path, mesh, library):
    arrays = [sample((), float), sample((0, 3)), sample((2, 5), bool), sample((4, 2), np.complex64)]
    for index, array in enumerate(arrays):
        placements = [Shard(0)] if array.ndim else None
        stored = save(library, tmp_path / str(index), sw.shard_tensor(array, mesh, placements))
        assert_same(sw.shard_tensor(stored, mesh, placements), array)
        assert_same(sw.compile(lambda: sw.shard_tensor(stored, mesh, placements))(), array)  # noqa: B023


@pytest.mark.slow
@pytest.mark.ranks(3)
def test_a_zarr_shard_has_one_writer(tmp_path, mesh, monkeypatch):
    zarr, array = pytest.importorskip("zarr"), sample((20,))
    writes = record(monkeypatch, zarr, "__setitem__")
    stored = save(zarr, tmp_path / "x", sw.shard_tensor(array, mesh, [Shard(0)]), chunks=(1,), shards=(8,))
    assert writes == [(slice(8 * sw.rank(), min(8 * sw.rank() + 8, 20)),)]
    np.testing.assert_array_equal(stored[...], array)


@pytest.mark.ranks(2)
def test_a_failed_or_refused_save_leaves_the_path_alone(tmp_path, mesh, monkeypatch, library):
    def fail(*_):
        raise OSError("the disk is full")

    x, drifted = sw.ones(8, mesh, [Shard(0)]), sw.ones(8, mesh)
    with drifted.edit_local() as block:
        block += sw.rank()
    stored = save(library, tmp_path / "old", x, chunks=(2,))
    with pytest.raises(ValueError, match="replicas"):
        save(library, tmp_path / "new", drifted)
    with pytest.raises(TypeError, match="bfloat16"):
        save(library, tmp_path / "new", x.astype(sw.bfloat16))
    if sw.rank() == 1:
        monkeypatch.setattr(type(stored), "__setitem__", fail)
    for name in ("new", "old"):
        with pytest.raises(FileError, match=r"disk is full|remove it first"):
            save(library, tmp_path / name, 2 * x, chunks=(2,))
    assert_same(x, stored[...])
    assert os.listdir(tmp_path) == ["old"]


@pytest.mark.ranks(3)
def test_netcdf_variables(tmp_path, mesh):
    netcdf, values = pytest.importorskip("netCDF4"), np.arange(6.0)
    path = tmp_path / f"{sw.rank()}.nc"
    with netcdf.Dataset(path, "w") as file:
        file.createDimension("x", 6)
        file.createVariable("packed", "i2", "x").scale_factor = 0.5
        file["packed"][:] = values
        file.createVariable("gaps", "f8", "x", fill_value=-999)[:5] = values[:5]
        file.createVariable("ragged", file.createVLType("i4", "row"), "x")[0] = np.arange(3, dtype="i4")
    with netcdf.Dataset(path) as file:
        assert_same(sw.shard_tensor(file["packed"], mesh, [Shard(0)]), values)
        with pytest.raises(TypeError, match="missing values"):
            sw.shard_tensor(file["gaps"], mesh, [Shard(0)])
        with pytest.raises(TypeError, match="missing values"):
            sw.from_local(file["gaps"], mesh, shape=(6,))
        with pytest.raises(TypeError, match="varying length"):
            sw.shard_tensor(file["ragged"], mesh, [Shard(0)])
        file["gaps"].set_auto_mask(False)
        assert_same(sw.shard_tensor(file["gaps"], mesh, [Shard(0)]), np.array([*values[:5], -999]))


def test_ragged_sources_are_refused(tmp_path):
    h5py = pytest.importorskip("h5py")
    with h5py.File(tmp_path / "x.h5", "w") as file:
        for source in (file.create_dataset("x", (3,), h5py.vlen_dtype(int)), [[1], [1, 2]]):
            with pytest.raises(sw.ShardwiseError, match="varying length"):
                sw.shard_tensor(source, sw.init_mesh())


@pytest.mark.ranks(4)
def test_a_memmap_is_copied_only_in_part(tmp_path, mesh):
    array = sample((400, 501)).astype(">f8")
    on_first_rank(lambda: np.save(tmp_path / "x.npy", array))
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    sw.release_memory()
    tracemalloc.start()
    x = sw.shard_tensor(mapped, mesh, [Shard(1)])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < array.nbytes / 2
    assert_same(x, array.astype(float))


@pytest.mark.slow
@pytest.mark.ranks(2)
def test_the_manuals_page(tmp_path, monkeypatch):
    for name in ("zarr", "h5py"):
        pytest.importorskip(name)
    monkeypatch.chdir(tmp_path)
    run = {}
    for code in (Path(__file__).parents[2] / "docs/checkpoints.md").read_text().split("```python")[1:]:
        exec(code.partition("```")[0], run)
    assert_same(run["by_rows"] + run["by_columns"], np.full((100, 60), 2.0))
    assert_same(sw.load("run/latest", run["mesh"])["model"]["w"], np.arange(12.0).reshape(4, 3))
