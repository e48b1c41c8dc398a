import re
import sys

import pytest

import shardwise as sw
from shardwise.examples import recommender


@pytest.mark.ranks(3)
@pytest.mark.filterwarnings("error::UserWarning")
def test_it_learns_the_genres_and_never_moves_a_table(monkeypatch, capsys):
    arguments = ["--items", "40000", "--width", "16", "--history", "8", "--batch", "64", "--steps", "60"]
    monkeypatch.setattr(sys, "argv", ["recommender", *arguments])
    with sw.comm_log() as log:
        recommender.main()
    assert max(event.bytes_received for event in log.events) < 40_000 * 16 * 4 / 100
    if sw.rank() == 0:
        lines = re.findall(r"fan of genre (\d): (.*)", capsys.readouterr().out)
        assert [items.count(f"({genre})") >= 3 for genre, items in lines] == [True] * 3


def test_too_few_items(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["recommender", "--items", "3"])
    with pytest.raises(SystemExit, match="at least 16"):
        recommender.main()
