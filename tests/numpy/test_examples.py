"""The two examples are plain NumPy scripts but for their import."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
import shardwise.numpy as snp
from shardwise.examples import cavity_flow, table_analysis

pytestmark = pytest.mark.filterwarnings("error")


def under_numpy(example):
    names = {"__name__": "plain"}
    exec(
        Path(example.__file__).read_text().replace("import shardwise.numpy as np", "import numpy as np"),
        names,
    )
    assert names["np"] is np and "sw" not in names
    return names


@pytest.mark.ranks(3)
def test_the_flow_is_numpys(split_from, tmp_path, capsys):
    split_from(2048)
    path = tmp_path / "flow.png"
    cavity_flow.main(["--size", "33", "--steps", "8", "--output", str(path)])
    printed, image = capsys.readouterr().out, path.read_bytes()
    mine = tmp_path / f"{sw.rank()}.png"
    under_numpy(cavity_flow)["main"](["--size", "33", "--steps", "8", "--output", str(mine)])
    assert printed == capsys.readouterr().out.replace(mine.name, path.name) and image == mine.read_bytes()
    assert struct.unpack(">II", image[16:24]) == (33, 33)
    assert len(zlib.decompress(image[41:-16])) == 33 * (1 + 3 * 33)


@pytest.mark.slow
def test_the_steady_vortex_is_the_known_one():
    stream, _, _ = cavity_flow.simulate(33, 100, 1500)
    # The usual benchmark value for Re = 100, which comes from a finer grid.
    assert stream.min() == pytest.approx(-0.1034, rel=0.04)


@pytest.mark.ranks(3)
def test_the_analysis_is_numpys(split_from, tmp_path, capsys):
    split_from(4096)
    snp.save(tmp_path / "table", table_analysis.made_up_table(900, 6, 3))
    for arguments in (["--rows", "2000"], [str(tmp_path / "table.npy"), "--groups", "3"]):
        table_analysis.main(arguments)
        printed = capsys.readouterr().out
        under_numpy(table_analysis)["main"](arguments)
        assert printed == capsys.readouterr().out
    with pytest.raises(SystemExit):
        table_analysis.main([str(tmp_path / "missing.npy")])
    assert "cannot read" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.ranks(4)
def test_the_analysis_receives_under_two_percent_of_its_table():
    with sw.comm_log() as log:
        table_analysis.main([])
    assert log.bytes_received < 0.02 * 400_000 * 16 * 8
