import copy
import itertools
import pickle

import numpy as np
import pytest

import shardwise as sw
from shardwise import DistAttr, Partial, ProcessMesh, Replicate, Shard, TensorSpec
from shardwise.layout import as_attr, box_slices, parts
from tests.simulation import grid_mesh, slices_of
from tests.support import all_layouts

MESH = ProcessMesh([[4, 1, 2], [3, 0, 7]], dim_names=("dp", "tp"))


def test_a_mesh_is_plain_data():
    twin = ProcessMesh(np.array([[4, 1, 2], [3, 0, 7]]), ["dp", "tp"])
    assert twin == MESH != ProcessMesh(MESH.grid)
    assert {MESH: 1}[twin] == 1
    assert (MESH.shape, MESH.size(), MESH.size("tp"), MESH.size(0)) == ((2, 3), 6, 3, 2)
    assert (7 in MESH, 5 in MESH, MESH.coordinate(7), MESH.group(0, [0])) == (True, False, (1, 2), (1, 0))
    assert MESH.submesh(dp=1) == ProcessMesh([3, 0, 7], ["tp"])
    assert MESH.submesh(dp=0, tp=-1).ranks == (2,)


def test_parts_are_balanced_and_nest():
    for length, coarse, factor in itertools.product(range(14), range(1, 5), range(1, 4)):
        fine = parts(length, coarse * factor)
        assert [index for part in fine for index in part] == list(range(length))
        assert max(map(len, fine)) - min(map(len, fine)) <= 1
        assert [part.start for part in fine[::factor]] == [part.start for part in parts(length, coarse)]
    assert [len(part) for part in parts(6, 4)] == [2, 1, 2, 1]


def test_placements_round_trip_and_give_the_right_boxes():
    mesh = grid_mesh((2, 3, 2))
    for attr in all_layouts(mesh, 2, "max"):
        assert as_attr(attr.placements, mesh, 2) is attr
        assert all(box_slices(attr.box((7, 2), r)) == slices_of(attr, (7, 2), r) for r in mesh.ranks)


@pytest.mark.parametrize(
    ("placements", "mapping"),
    [
        (None, ((), ())),
        ([Shard(-1), Replicate()], ((), (0,))),
        ({"tp": Shard(0)}, ((1,), ())),
        ([Shard(0), Shard(-2)], ((0, 1), ())),
        ([Shard(0, order=1), Shard(0, order=0)], ((1, 0), ())),
        ([Shard(0), Shard(0, order=0)], ((1, 0), ())),
        ([Shard(0, order=1), Shard(0)], ((1, 0), ())),
    ],
)
def test_ways_to_write_placements(placements, mapping):
    assert as_attr(placements, MESH, 2).dims_mapping == mapping


def test_ways_to_write_a_dist_attr():
    attr = DistAttr(MESH, [-1, 0], partial=[1])
    assert attr is DistAttr(MESH, [[], ["dp"]], {"tp": "sum"}) is DistAttr(MESH, np.array([-1, 0]), {1})
    assert (attr.dims_mapping, attr.partial) == (((), (0,)), {1: "sum"})
    assert attr.placements == [Shard(1), Partial()]
    assert str(attr) == "[dp: Shard(1), tp: Partial()]"


def test_specs_survive_copying_and_cannot_change():
    spec = TensorSpec([3, 4], DistAttr(MESH, [-1, 0], {1: "min"}), "int8")
    assert copy.deepcopy(spec) is pickle.loads(pickle.dumps(spec)) is spec
    for frozen in (spec, spec.attr, spec.mesh):
        with pytest.raises(AttributeError, match="cannot be changed"):
            frozen.shape = (1,)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: ProcessMesh([]), "at least one rank"),
        (lambda: ProcessMesh([[0, 1], [2]]), "same length"),
        (lambda: ProcessMesh([0, 1, 1]), "rank 1 appears twice"),
        (lambda: ProcessMesh([0, -1]), "integers from 0"),
        (lambda: ProcessMesh([0.0, 1.0]), "integers from 0"),
        (lambda: ProcessMesh([[0, 1]], ("a", "a")), "2 different dim names"),
        (lambda: MESH.size("pp"), "no dim 'pp'"),
        (lambda: MESH.submesh(dp=2), "outside mesh dim 'dp'"),
        (lambda: Shard("dp"), "number of a tensor axis"),
        (lambda: Partial("avg"), "one of"),
        (lambda: as_attr([Shard(0)], MESH, 2), "1 placements for a mesh with 2 dims"),
        (lambda: as_attr([Shard(2), Replicate()], MESH, 2), "2-D tensor does not have"),
        (lambda: as_attr([Shard(0), Replicate], MESH, 2), "not a placement"),
        (lambda: as_attr([Shard(0, order=0)] * 2, MESH, 2), "same order"),
        (lambda: as_attr([Partial("max"), Partial()], MESH, 2), "one op"),
        (lambda: as_attr({"dp": Shard(0), 0: Shard(1)}, MESH, 2), "twice"),
        (lambda: DistAttr(MESH, [0, 0]), "'dp' is used twice"),
        (lambda: DistAttr(MESH, [0], [0]), "'dp' is used twice"),
        (lambda: DistAttr(MESH, [2]), "no dim 2"),
        (lambda: DistAttr(MESH, 0), "one entry for each"),
        (lambda: DistAttr(MESH, [Shard(0), Replicate()]), "no dim Shard"),
        (lambda: TensorSpec((3,), DistAttr(MESH, [0, 1])), "has 1 axes"),
        (lambda: TensorSpec((-3,), DistAttr(MESH, [0])), "negative"),
        (lambda: TensorSpec((3,), [Shard(0), Replicate()]), "a shape and a DistAttr"),
    ],
)
def test_errors_name_the_cause(make, message):
    with pytest.raises(ValueError, match=message) as caught:
        make()
    assert isinstance(caught.value, sw.ShardwiseError)
