import io

import numpy as np
import pytest

import shardwise as sw
from shardwise.runtime.visualize import Picture

MESH = sw.ProcessMesh([[0, 1], [2, 3]], ("dp", "tp"))


def drawn(shape, mapping, partial=(), mesh=MESH):
    file = io.StringIO()
    sw.visualize(sw.TensorSpec(shape, sw.DistAttr(mesh, mapping, partial)), file=file)
    return file.getvalue().splitlines()[1:]


def test_blocks_with_their_indices():
    assert drawn((5, 4), ["tp", "dp"]) == [
        "       0:2      2:4",
        "    +--------+--------+",
        "0:3 | rank 0 | rank 2 |",
        "    +--------+--------+",
        "3:5 | rank 1 | rank 3 |",
        "    +--------+--------+",
    ]


def test_replicas_terms_and_empty_blocks():
    assert "| ranks 0,1 | ranks 2,3 |" in drawn((4,), ["dp"])[2]
    assert [line.strip(" |") for line in drawn((), [], ["tp"])[1:3]] == ["term: ranks 0,2", "term: ranks 1,3"]
    assert "".join(drawn((3,), [["dp", "tp"]])).count("(empty)") == 1
    assert drawn((2, 3, 4), ["dp", "tp", -1])[-2].startswith("1:2, 2:3 | rank 3")


def test_a_large_mesh_is_abridged():
    mesh = sw.ProcessMesh(np.arange(4096).reshape(64, 64))
    lines = drawn((640, 640), [0, 1], mesh=mesh)
    assert len(lines) == 10 and "rank 4095" in lines[-2]


def test_dim_names_stay_text_in_a_notebook():
    mesh = sw.ProcessMesh([0, 1], ["<script>"])
    page = Picture(sw.TensorSpec((4,), sw.DistAttr(mesh, [0])))._repr_html_()
    assert "<script>" not in page and "&lt;script&gt;" in page and page.count("<td") == 2


@pytest.mark.ranks(2)
def test_rank_0_draws_and_nothing_is_sent(mesh, capsys):
    x = sw.zeros((4,), mesh, [sw.Shard(0)])
    with sw.comm_log() as log:
        sw.visualize(x)
    assert not log.events
    assert ("| rank 0 | rank 1 |" in capsys.readouterr().out) == (sw.rank() == 0)
    with pytest.raises(TypeError, match="not ndarray"):
        sw.visualize(np.ones(3))
