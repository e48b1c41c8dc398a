"""Formats that other tools share: safetensors, Hugging Face folders and .npy."""

import io
import json
import os
import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import shardwise as sw
from shardwise import Shard
from shardwise.io import FormatError, single_file, stored
from shardwise.io.pages import PAGE_BYTES
from tests.io.test_checkpoints import DTYPES, on_first_rank
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

WEIGHTS = {np.dtype(dtype).name: sample((5, 3), dtype) for dtype in DTYPES[:-1]}


def write_hub_folder(folder, **moved):
    """As in Hugging Face's cache, the shards are links to files elsewhere."""
    (folder / "model").mkdir()
    where = {name: f"model-0000{index % 2}-of-00002.safetensors" for index, name in enumerate(WEIGHTS)}
    for index, file in enumerate(set(where.values())):
        save_file({name: WEIGHTS[name] for name in where if where[name] == file}, folder / f"blob{index}")
        (folder / "model" / file).symlink_to(f"../blob{index}")
    (folder / "model/model.safetensors.index.json").write_text(json.dumps({"weight_map": where | moved}))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["model", "one", "one/weights.safetensors"])
def test_files_of_the_safetensors_library(tmp_path, mesh, name):
    def write():
        write_hub_folder(tmp_path)
        (tmp_path / "one").mkdir()
        save_file(WEIGHTS, tmp_path / "one/weights.safetensors")

    on_first_rank(write)
    loaded = sw.load(tmp_path / name, mesh, {key: [Shard(index % 2)] for index, key in enumerate(WEIGHTS)})
    assert loaded.keys() == WEIGHTS.keys()
    for key, array in WEIGHTS.items():
        np.testing.assert_array_equal(loaded[key].numpy(), array, strict=True)


@pytest.mark.parametrize(
    ("file", "message"),
    [
        ("../blob0", "outside its folder"),
        ("gone", "missing"),
        ("model-00000-of-00002.safetensors", "not hold"),
    ],
)
def test_bad_hub_index(tmp_path, file, message):
    write_hub_folder(tmp_path, extra=file)
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.load(tmp_path / "model", sw.init_mesh())


@pytest.mark.parametrize(
    ("name", "message"), [("model.safetensors", "git lfs pull"), ("pytorch_model.bin", "never read")]
)
def test_folders_without_weights(tmp_path, name, message):
    (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.load(tmp_path, sw.init_mesh())


@pytest.mark.ranks(3)
def test_the_library_opens_an_export(tmp_path, mesh):
    state = {name: sw.shard_tensor(array, mesh, [Shard(1)]) for name, array in WEIGHTS.items()}
    sw.save(tmp_path / "m.safetensors", {"layer": state, "step": 4})
    opened = load_file(tmp_path / "m.safetensors")
    assert len(opened) == len(WEIGHTS)
    for name, array in WEIGHTS.items():
        np.testing.assert_array_equal(opened[f"layer.{name}"], array, strict=True)
    with pytest.raises(TypeError, match="complex128"):
        sw.save(tmp_path / "m.safetensors", {"z": np.array([1j])})


def npy_bytes(array, version=None):
    file = io.BytesIO()
    np.lib.format.write_array(file, array, version)
    return file.getvalue()


def npy_with_shape(text):
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': {text}}}".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header


@pytest.mark.ranks(4)
@pytest.mark.parametrize("shape", [(), (0, 2), (5,), (2, 5, 3), (3, 40_000)])
def test_save_npy_writes_numpys_bytes(tmp_path, shape):
    array = sample(shape, np.int64)
    layouts = [layout for mesh in world_meshes() for layout in all_layouts(mesh, array.ndim)]
    for layout in [*layouts[:: len(shape) or 1], sw.DistAttr(sw.ProcessMesh([3, 1]), [-1] * array.ndim)]:
        sw.save_npy(tmp_path / "x", distribute(array, layout))
        assert (tmp_path / "x.npy").read_bytes() == npy_bytes(array)


@pytest.mark.ranks(3)
@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
@pytest.mark.parametrize(
    "array",
    [
        np.asfortranarray(sample((4, 5, 2), np.complex64).astype(">c8")),
        sample((7, 2), np.int32).astype(">i4"),
        sample((2,), bool),
        sample((2,), np.longdouble),
        np.array(2.5),
        np.ones((3, 0)),
    ],
)
def test_load_npy(tmp_path, mesh, array, version):
    on_first_rank(lambda: (tmp_path / "x.npy").write_bytes(npy_bytes(array, version)))
    for layout in all_layouts(mesh, array.ndim):
        assert_same(
            sw.load_npy(tmp_path / "x.npy", mesh, layout), array.astype(array.dtype.newbyteorder("="))
        )


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (npy_bytes(np.array([{}])), "object array"),
        (npy_bytes(np.ones(9))[:-1], "truncated"),
        (npy_bytes(np.ones(9))[:20], "truncated"),
        (npy_bytes(np.ones(9)).replace(b"\x01", b"\x04", 1), "newer"),
        (b"1,2,3\n4,5,6\n", "not a .npy file"),
        (npy_bytes(np.array(["a"])), "numbers or bools"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{", "header claims 4294967295 bytes"),
        (npy_with_shape(f"({10**6}, {10**6})"), "truncated"),
        (npy_with_shape(f"(0, {10**30})"), "no array can have"),
        (npy_with_shape("-" * 9000 + "1"), "corrupt"),
    ],
    ids=range(10),
)
def test_bad_npy(tmp_path, mesh, data, message):
    on_first_rank(lambda: (tmp_path / "x.npy").write_bytes(data))
    with pytest.raises((FormatError, TypeError), match=message):
        sw.load_npy(tmp_path / "x.npy", mesh)


def test_random_boxes_through_a_tiny_buffer(tmp_path, monkeypatch):
    for name, value in {"_WINDOW_BYTES": 100, "CHECKED_BYTES": 24, "_PAGE_BYTES": 16}.items():
        monkeypatch.setattr(stored, name, value)
    rng = np.random.default_rng(0)
    for case in range(300):
        array = sample(rng.integers(1, 12, rng.integers(4)), "f4", seed=case)
        (tmp_path / "raw").write_bytes(b"abc" + array.tobytes())
        sums = stored.checksums(stored.host_bytes(array)) if case % 2 else None
        box = tuple(range(*sorted(rng.choice(length + 1, 2, replace=False))) for length in array.shape)
        out = np.empty(tuple(map(len, box)), "f4")
        stored.StoredArray(tmp_path / "raw", 3, array.shape, array.dtype, sums).read(box, out)
        np.testing.assert_array_equal(out, array[np.ix_(*box)])


@pytest.mark.ranks(4)
@pytest.mark.parametrize("name", ["checkpoint", "x.safetensors"])
def test_a_rank_reads_and_holds_only_its_part(tmp_path, mesh, monkeypatch, name):
    x, reads, read = sw.ones((1000, 2001), mesh, [Shard(0)]), [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: reads.append(read(*arguments)) or reads[-1])
    sw.release_memory()
    tracemalloc.start()
    sw.save(tmp_path / name, {"x": x})
    saving = tracemalloc.get_traced_memory()[1]
    sw.load(tmp_path / name, mesh, {"x": [Shard(0)]})
    loading = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert saving < 0.2 * x.local.nbytes
    assert x.local.nbytes <= loading < 1.5 * x.local.nbytes
    assert x.local.nbytes <= sum(reads) < 1.1 * x.local.nbytes


def write_safetensors(path, entries, data):
    header = json.dumps(entries).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)


@pytest.mark.parametrize("name", ["m.safetensors", "m.safetensors.index.json"])
def test_a_quantized_entry_hides_no_other(tmp_path, name):
    entries = {
        "scale": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]},
        "w": {"dtype": "F8_E4M3", "shape": [2, 2], "data_offsets": [4, 8]},
    }
    write_safetensors(tmp_path / "m.safetensors", entries, np.float32(2.5).tobytes() + bytes(4))
    index = {"weight_map": dict.fromkeys(entries, "m.safetensors")}
    (tmp_path / "m.safetensors.index.json").write_text(json.dumps(index))
    listed = {key: (info.shape, info.dtype.name) for key, info in sw.io.list_tensors(tmp_path / name).items()}
    assert listed == {"scale": ((1,), "float32"), "w": ((2, 2), "float8_e4m3fn")}
    assert_same(sw.load(tmp_path / name, sw.init_mesh(), only=["scale"])["scale"], np.float32([2.5]))
    with pytest.raises(FormatError, match=r"'w' has dtype float8_e4m3fn.*`only`"):
        sw.load(tmp_path / name, sw.init_mesh())


@pytest.mark.parametrize("shape", [[0, 2**62], [0] * 70])
def test_an_empty_entry_of_an_impossible_shape(tmp_path, shape):
    entries = {"w": {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}
    write_safetensors(tmp_path / "m.safetensors", entries, b"")
    with pytest.raises(FormatError, match="corrupt"):
        sw.load(tmp_path, sw.init_mesh())


def record_pages(monkeypatch):
    pages = set()

    def write_at(path, pieces):
        for offset, data in pieces:
            pages.update(range(offset // PAGE_BYTES, -(-(offset + len(data)) // PAGE_BYTES)))
        stored.write_at(path, pieces)

    monkeypatch.setattr(single_file, "write_at", write_at)
    return pages


def assert_one_writer_a_page(pages, path):
    count = -(-path.stat().st_size // PAGE_BYTES)
    # Rank 0 also writes the header.
    mine = np.isin(np.arange(count), [*pages, *([] if sw.rank() else [0])]).astype(int)
    writers = sw.from_local(mine, sw.init_mesh(), [sw.Partial()], shape=(count,))
    np.testing.assert_array_equal(writers.numpy(), 1)
    pages.clear()


@pytest.mark.slow
@pytest.mark.ranks(4)
@pytest.mark.parametrize("shape", [(7,), (40_001,), (5, 35_003), (3, 3, 3, 2_001)])
def test_no_two_ranks_write_one_page_of_a_npy_file(tmp_path, monkeypatch, shape):
    array, pages = sample(shape, np.int64), record_pages(monkeypatch)
    layouts = [layout for mesh in world_meshes() for layout in all_layouts(mesh, array.ndim)]
    for layout in layouts[:: len(shape)]:
        sw.save_npy(tmp_path / "x", distribute(array, layout))
        assert (tmp_path / "x.npy").read_bytes() == npy_bytes(array)
        assert_one_writer_a_page(pages, tmp_path / "x.npy")


@pytest.mark.ranks(4)
def test_no_two_ranks_write_one_page_of_an_export(tmp_path, monkeypatch):
    rng, pages, arrays, state = np.random.default_rng(0), record_pages(monkeypatch), {}, {}
    meshes = [*world_meshes(), sw.ProcessMesh([3, 1]), sw.ProcessMesh([2])]
    for name in map(str, range(40)):
        shape = [(), (0, 3), (3,), (9, 1_001), (2, 33_001), (16_384,)][rng.integers(6)]
        arrays[name] = sample(shape, rng.choice(["f4", "f8", "i2"]), seed=int(name))
        layouts = list(all_layouts(meshes[rng.integers(len(meshes))], len(shape)))
        state[name] = distribute(arrays[name], layouts[rng.integers(len(layouts))])
    sw.save(tmp_path / "m.safetensors", state)
    assert_one_writer_a_page(pages, tmp_path / "m.safetensors")
    for name, array in load_file(tmp_path / "m.safetensors").items():
        assert_same(state[name], array)


@pytest.mark.ranks(3)
def test_a_block_of_rows_sends_less_than_a_page(tmp_path, mesh):
    x = sw.ones((300, 1001), mesh, [Shard(0)])
    with sw.comm_log() as log:
        sw.save_npy(tmp_path / "x", x)
    assert log.counts == {"all_to_all": 1}
    assert log.events[0].bytes_received <= PAGE_BYTES + 16
