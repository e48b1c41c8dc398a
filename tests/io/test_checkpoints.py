import cProfile
import json
import math
import pstats
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

import shardwise as sw
from shardwise import Partial, Replicate, Shard
from shardwise.io import FileError, FormatError, list_tensors
from tests.io.training_run import Run
from tests.support import all_layouts, assert_same, distribute, sample, world_meshes

FIXTURE = Path(__file__).parent / "format_1"
DTYPES = ["?", "i1", "u2", "i4", "u8", "f2", sw.bfloat16, "f4", "f8", "c8", "c16"]
PLAIN = {
    "nothing": None,
    "flag": True,
    "big": -(2**200),
    "floats": [0.1, -0.0, math.inf, math.nan, 1 - 2j],
    "text": 'naïve "\n\U0001f600',
    "bytes": b"\x00\xff",
    "nested": {"tuple": (1, [2, ()]), "empty": {}, "tensor": "not a tag"},
    "keys": {1: "int", "1": "str", (2, "a"): "tuple", None: 0.5},
    "scalar": np.float32(1.5),
    "array": np.arange(6, dtype=np.int16).reshape(2, 3).T,
}


def on_first_rank(action):
    """Change files between two barriers."""
    ones = sw.ones(sw.world_size(), sw.init_mesh(), [Shard(0)])
    ones.numpy()
    if sw.rank() == 0:
        action()
    ones.numpy()


@pytest.mark.ranks(3, 4)
@pytest.mark.parametrize("name", ["checkpoint", "export.safetensors"])
@pytest.mark.parametrize("shape", [(5, 7), (1, 2), (0, 3)])
def test_any_layout_loads_in_any_layout(tmp_path, name, shape):
    layouts = [layout for mesh in world_meshes() for layout in all_layouts(mesh, 2)]
    arrays = {str(index): sample(shape, seed=index) for index in range(len(layouts))}
    sw.save(tmp_path / name, {key: distribute(arrays[key], layouts[int(key)]) for key in arrays})
    for shift in (1, 2, 7):
        wanted = {key: layouts[(int(key) + shift) % len(layouts)] for key in arrays}
        with sw.comm_log() as log:
            loaded = sw.load(tmp_path / name, sw.init_mesh(), wanted)
        assert not log.events
        for key, array in arrays.items():
            assert loaded[key].dist_attr is wanted[key]
            assert_same(loaded[key], array)


@pytest.mark.ranks(4)
def test_saved_on_four_ranks_loaded_on_fewer(tmp_path, mesh):
    qkv = sample((6, 3, 4, 2))
    sw.save(tmp_path / "c", {"block": {"qkv": sw.shard_tensor(qkv, mesh, [Shard(2)])}})
    for ranks in ([3, 1], [2]):
        loaded = sw.load(tmp_path / "c", sw.ProcessMesh(ranks), {"block.qkv": [Shard(2)]})["block"]["qkv"]
        assert (loaded.local is None) == (sw.rank() not in ranks)
        assert_same(loaded, qkv)


@pytest.mark.ranks(3)
def test_stages_on_sub_meshes(tmp_path, mesh):
    stages, a = [sw.ProcessMesh([2, 0]), sw.ProcessMesh([1])], sample((5, 3))
    state = [distribute(a, sw.DistAttr(stages[0], [-1, -1], [0])), sw.shard_tensor(2 * a, stages[1])]
    sw.save(tmp_path / "c", {"stages": state})
    loaded = sw.load(tmp_path / "c", mesh, {"stages": {0: sw.DistAttr(stages[1], [0, -1])}})["stages"]
    assert [x.mesh for x in loaded] == [stages[1], mesh]
    assert_same(loaded[0], a)
    assert_same(loaded[1], 2 * a)


@pytest.mark.ranks(2)
def test_dtypes_scalars_and_strided_blocks(tmp_path, mesh):
    arrays = {np.dtype(dtype).name: sample((3, 5), dtype) for dtype in DTYPES}
    state = {name: sw.shard_tensor(a, mesh, [Shard(1)]).T for name, a in arrays.items()}
    sw.save(tmp_path / "c", {**state, "total": state["complex128"].sum()})
    loaded = sw.load(tmp_path / "c", mesh, {name: [Shard(1)] for name in arrays})
    for name, array in arrays.items():
        np.testing.assert_array_equal(loaded[name].numpy(), array.T, strict=True)
    assert_same(loaded["total"], arrays["complex128"].sum())


@pytest.mark.ranks(2)
@pytest.mark.parametrize("name", ["checkpoint", "export.safetensors"])
def test_plain_values_come_back_as_they_were(tmp_path, mesh, name):
    sw.save(tmp_path / "new" / name, PLAIN)
    assert repr(sw.load(tmp_path / "new" / name, mesh)) == repr(PLAIN)
    placed = sw.load(tmp_path / "new" / name, mesh, {"array": [Shard(0)]}, only=["array"])
    assert list(placed) == ["array"]
    assert_same(placed["array"], PLAIN["array"])


@pytest.mark.ranks(4)
def test_replicas_and_ties_are_written_once_and_by_turns(tmp_path):
    mesh = sw.init_mesh((2, 2))
    w, v = (sw.shard_tensor(sample((8, 8), seed=seed), mesh, [Replicate(), Shard(0)]) for seed in (0, 1))
    with sw.comm_log() as log:
        sw.save(tmp_path / "c", {"w": w, "tied": w, "v": v})
    assert not log.events
    shards = [load_file(path) for path in (tmp_path / "c").glob("*.safetensors")]
    assert [sum(block.size for block in shard.values()) for shard in shards] == [32] * 4
    assert_same(sw.load(tmp_path / "c", mesh)["tied"], w.numpy())
    assert list_tensors(tmp_path / "c") == dict.fromkeys(["w", "tied", "v"], ((8, 8), np.dtype(float)))


@pytest.mark.ranks(1, 3)
def test_format_version_1_still_loads(mesh):
    loaded = sw.load(FIXTURE, mesh, {"model.w": [Shard(1)]})
    assert_same(loaded["model"]["w"], np.arange(15, dtype=np.float32).reshape(5, 3))
    assert_same(loaded["model"]["b"], np.array([0.5, -2, 3], sw.bfloat16))
    assert_same(loaded["phase"], np.array([1j, 2 - 1j]))
    assert repr(loaded["plain"]) == repr(PLAIN)


def edit_index(change):
    def damage(folder):
        index = json.loads((folder / "index.json").read_text())
        change(index)
        (folder / "index.json").write_text(json.dumps(index))

    return damage


def edit_last_shard(change):
    def damage(folder):
        path = max(folder.glob("*.safetensors"))
        path.write_bytes(change(path.read_bytes()))

    return damage


HUGE = {"shape": [10**6, 10**6], "cuts": [[0, 3, 10**6], [0, 10**6]]}
EMPTY_AND_IMPOSSIBLE = {"shape": [0, 10**30], "cuts": [[0, 0], [0, 10**30]], "shards": [None]}
DAMAGES = [
    ("is missing", lambda folder: max(folder.glob("*.safetensors")).unlink()),
    ("truncated", edit_last_shard(lambda data: data[:-1])),
    ("truncated", edit_last_shard(lambda data: b"")),
    ("corrupt", edit_last_shard(lambda data: b"\xff" * 8 + data[8:])),
    ("checksum", edit_last_shard(lambda data: data[:-9] + bytes([data[-9] ^ 1]) + data[-8:])),
    ("index says", edit_last_shard(lambda data: data.replace(b"F64", b"I64"))),
    ("newer format version 2", edit_index(lambda index: index.update(version=2))),
    ("outside its folder", edit_index(lambda index: index["files"].append("../other.safetensors"))),
    ("outside its folder", edit_index(lambda index: index["files"].append("/other.safetensors"))),
    ("corrupt", edit_index(lambda index: index["files"].pop())),
    ("corrupt", edit_index(lambda index: index["tensors"].clear())),
    ("do not tile", edit_index(lambda index: index["tensors"]["w"].update(shape=[7, 4]))),
    ("index says", edit_index(lambda index: index["tensors"]["w"].update(HUGE))),
    ("corrupt", edit_index(lambda index: index["tensors"]["w"].update(EMPTY_AND_IMPOSSIBLE))),
    ("corrupt", edit_index(lambda index: index["tensors"]["w"].update(cuts=[[0, 3.0, 6], [0, 4]]))),
    ("corrupt", edit_index(lambda index: index["tensors"]["w"].update(shards=[0, 0]))),
    ("corrupt", edit_index(lambda index: index["tensors"]["w"].update(dtype="object"))),
    ("no shard", edit_index(lambda index: index["tensors"]["w"].update(shards=[0, None]))),
    ("corrupt", lambda folder: (folder / "index.json").write_text('{"format": "shard')),
    ("did not finish", lambda folder: (folder / "index.json").unlink()),
    ("no such file", shutil.rmtree),
]


@pytest.mark.ranks(2)
@pytest.mark.parametrize(("message", "damage"), DAMAGES)
def test_damage_raises_on_every_rank(tmp_path, mesh, message, damage):
    sw.save(tmp_path / "c", {"w": sw.shard_tensor(sample((6, 4)), mesh, [Shard(0)])})
    on_first_rank(lambda: damage(tmp_path / "c"))
    with pytest.raises((FormatError, FileError), match=message):
        sw.load(tmp_path / "c", mesh, {"w": [Shard(0)]})


@pytest.mark.ranks(2)
def test_bad_placements(tmp_path, mesh):
    sw.save(tmp_path / "c", {"model": {"weight": sw.ones(3, mesh)}, "step": 3})
    with pytest.raises(ValueError, match=r"'model\.wieght'.*did you mean 'model\.weight'"):
        sw.load(tmp_path / "c", mesh, {"model.wieght": [Shard(0)]})
    with pytest.raises(ValueError, match=r"'model\.weight'.*1-D"):
        sw.load(tmp_path / "c", mesh, {"model.weight": [Shard(1)]})
    with pytest.raises(TypeError, match="dict by name"):
        sw.load(tmp_path / "c", mesh, [Shard(0)])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"a": {"b": {1, 2}}}, "'a.b' is a set"),
        ({"a": np.array([None])}, "dtype object"),
        ({"a": np.ma.masked_array([1])}, "MaskedArray"),
        ({"a.b": np.ones(1), "a": {"b": np.ones(1)}}, "'a.b' is taken"),
        ({"\udc80": np.ones(1)}, "not valid Unicode"),
        ([1], "is a dict"),
    ],
)
def test_what_cannot_be_saved_is_refused(tmp_path, state, message):
    with pytest.raises(sw.ShardwiseError, match=message):
        sw.save(tmp_path / "c", state)
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(2)
def test_ranks_that_disagree(tmp_path, mesh):
    x = sw.ones(4, mesh, [Partial()])
    with pytest.raises(ValueError, match="same call"):
        sw.save(tmp_path / str(sw.rank()), {"x": x})
    with pytest.raises(ValueError, match="same call"):
        sw.save(tmp_path / "c", {"x": x} if sw.rank() else {})
    for kind in (int, np.array):
        with pytest.warns(UserWarning, match="rank 1 differ"):
            sw.save(tmp_path / "c", {"x": x, "rank": kind(sw.rank())})
        assert sw.load(tmp_path / "c", mesh)["rank"] == 0


@pytest.mark.ranks(3)
def test_a_run_of_release_0_1_continues_as_it_did_then(tmp_path, mesh):
    path, run = FIXTURE.with_name("format_1_run"), Run(seed=2)
    saved = sw.load(path, mesh)
    for part, state in zip(run.parts, saved["before"], strict=True):
        part.load_state_dict(state)
    run.step()
    assert run.rng.state == saved["after"][-1]
    sw.save(tmp_path / "c", {"after": run.state()})
    names = [name for name in list_tensors(path) if name.startswith("after.")]
    then, now = (sw.load(place, mesh, only=names) for place in (path, tmp_path / "c"))
    for name in names:
        np.testing.assert_allclose(*(s[name].numpy().astype(float) for s in (now, then)), 1e-5, 1e-6)


WAYS_TO_SAVE = {
    "checkpoint": lambda path, x: sw.save(path / "c", {"x": x}),
    "export": lambda path, x: sw.save(path / "c.safetensors", {"x": x}),
    "background": lambda path, x: sw.save(path / "c", {"x": x}, background=True),
    "npy": lambda path, x: sw.save_npy(path / "c", x),
}


@pytest.mark.ranks(4)
@pytest.mark.parametrize("way", WAYS_TO_SAVE)
@pytest.mark.parametrize("first", [Replicate(), Shard(0), Partial()], ids=str)
def test_replicas_that_differ_are_refused(tmp_path, way, first):
    x = sw.ones((5, 3), sw.init_mesh((2, 2)), [first, Replicate()])
    with x.edit_local() as block:
        block[-1, -1] = np.nextafter(block[-1, -1], 2 if sw.rank() == 3 else block[-1, -1])
    with pytest.raises(ValueError, match=r"'x' is replicated, but its replicas on ranks [02] and 3 differ"):
        WAYS_TO_SAVE[way](tmp_path, x)
    assert not list(tmp_path.iterdir())


@pytest.mark.ranks(2)
def test_replicas_are_compared_by_value_and_one_can_be_kept(tmp_path, mesh):
    for dtype in (float, np.longdouble):
        a = np.array([[1, np.nan, np.inf], [3, 4, 5]], dtype) / 3
        sw.save_npy(tmp_path / "x", sw.from_local(np.asarray(a, order="CF"[sw.rank()]), mesh, shape=(2, 3)))
        np.testing.assert_array_equal(np.load(tmp_path / "x.npy"), a)
    x = sw.ones(3, mesh)
    with x.edit_local() as block:
        block += sw.rank()
    sw.save(tmp_path / "c", {"x": x.reshard(None, sw.ProcessMesh([0]))})
    assert_same(sw.load(tmp_path / "c", mesh)["x"], np.ones(3))


@pytest.mark.ranks(3)
def test_the_manuals_recipe_for_loading_data(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/checkpoints.md").read_text()
    recipe = page.partition("## Loading data a rank at a time")[2].split("```")[1].removeprefix("python")
    monkeypatch.chdir(tmp_path)
    run = {"np": np, "sw": sw, "Shard": Shard, "mesh": sw.init_mesh()}
    exec(recipe, run)
    data, weight = np.load("samples.npy"), np.ones(4)
    for step in range(3):
        batch = data[np.random.default_rng([0, step]).integers(len(data), size=10)]
        weight -= 0.1 * 2 * batch.T @ (batch @ weight) / len(batch)
    assert_same(sw.load("run/trained", run["mesh"])["weight"], weight)


def test_nested_placements_look_at_each_name_once(tmp_path):
    def calls(count):
        state = {f"layer{index}": {"w": np.ones(1)} for index in range(count)}
        sw.save(tmp_path / "c.safetensors", state)
        profile, placements = cProfile.Profile(), {name: {"w": [Shard(0)]} for name in state}
        profile.runcall(sw.load, tmp_path / "c.safetensors", sw.init_mesh(), placements, only=[])
        return pstats.Stats(profile).total_calls

    assert calls(400) < 11 * calls(40)
