"""NumPy's functions that are made of other ops: their options, corners, errors and traffic."""

import inspect
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import shardwise as sw
from shardwise import Replicate, Shard
from shardwise.ops import fallback
from shardwise.runtime.registry import HANDLERS
from tests.support import assert_same, sample, without_fallback

pytestmark = pytest.mark.ranks(3)

CASES = Path(__file__).with_name("composition_cases.txt").read_text().splitlines()[1:]
ARRAYS = {
    "s": sample(()),
    "v": sample(7),
    "f": sample(7, np.float32, 1),
    "z": sample(7, complex, 2),
    "n": np.array([0.5, np.nan, -1, 2, np.nan, 0, 1]),
    "i": np.array([3, 1, 9, 1, 4, 6, 2]),
    "u": np.array([200, 3, 0, 255, 17, 90, 128], np.uint8),
    "b": np.array([1, 0, 0, 1, 1, 0, 1], bool),
    "m": sample((7, 3), seed=3),
    "k": sample((7, 3), np.int32),
    "e": np.empty((0, 3)),
    "t": sample((4, 2, 3)),
    "q": sample((4, 3, 3)),
}


def after(write, x, *arguments):
    x = x.copy()
    write(x, *arguments)
    return x


NAMES = {
    "np": np,
    "after": after,
    "windows": np.lib.stride_tricks.sliding_window_view,
    "MODES": ("valid", "same", "full"),
}


def assert_alike(found, expected):
    if isinstance(expected, tuple | list):
        assert (type(found), len(found)) == (type(expected), len(expected))
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, np.ndarray | np.generic):
        assert_same(found, expected)
    else:
        assert found == expected


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.filterwarnings("error::shardwise.errors.LostWriteWarning")
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("placement", [Shard(0), Shard(-1)], ids=str)
def test_it_does_what_numpy_does_with_no_fallback(mesh, placement, case):
    code = compile(case, "case", "eval")
    tensors = {
        name: sw.shard_tensor(array, mesh, [placement if array.ndim else Replicate()])
        for name, array in ARRAYS.items()
        if name in case
    }
    try:
        expected = eval(code, NAMES | ARRAYS)
    except (IndexError, TypeError, ValueError) as error:
        assert "), np." not in case, "an error would hide the other expressions of this line"
        kind = next(kind for kind in (IndexError, TypeError, ValueError) if isinstance(error, kind))
        with without_fallback(), pytest.raises(kind) as caught:
            eval(code, NAMES | tensors)
        assert isinstance(caught.value, sw.ShardwiseError)
    else:
        with without_fallback():
            found = eval(code, NAMES | tensors)
        assert_alike(found, expected)


@pytest.mark.parametrize(
    "call",
    [
        lambda x: np.tile(x, 2),
        lambda x: np.gradient(x, axis=0),
        lambda x: np.nanmax(x, 1, initial=0),
        lambda x: np.linalg.svd(x, full_matrices=False).U,
        lambda x: np.add.reduceat(x, [0, 2]),
    ],
)
def test_results_stay_replicated_where_the_fallback_gave_them(mesh, call):
    with warnings.catch_warnings(action="ignore", category=sw.FallbackWarning):
        result = call(sw.shard_tensor(ARRAYS["m"], mesh, [Shard(0)]))
    assert result.placements == (Replicate(),)
    np.testing.assert_allclose(result.local, call(ARRAYS["m"]))


def test_what_a_tensor_cannot_hold_takes_the_fallback(mesh, monkeypatch):
    monkeypatch.setattr(fallback, "_warned", set())
    x = sw.shard_tensor([1.0, -1.0, 2.0], mesh, [Shard(0)])
    with pytest.warns(sw.FallbackWarning, match="select"):
        assert np.select([x > 0], ["up"], "down").tolist() == ["up", "down", "up"]


ROWS = 30_000


@pytest.mark.parametrize(
    ("call", "most_numbers"),
    [
        (lambda x, v: np.repeat(x, 3, 0), 0),
        (lambda x, v: np.tile(x, (1, 4)), 0),
        (lambda x, v: np.cross(x, x + 1), 0),
        (lambda x, v: np.interp(v, [0, 1], [2, 3]) + np.digitize(v, [0, 1]) + np.polyval([1, 2, 3], v), 0),
        (lambda x, v: np.select([v > 0], [v]), 0),
        (lambda x, v: np.fill_diagonal(x, 0), 0),
        (lambda x, v: np.gradient(v), 10),
        (lambda x, v: np.convolve(v, np.ones(5), "same"), 4),
        (lambda x, v: np.lib.stride_tricks.sliding_window_view(v, 5).mean(1), 4),
        (lambda x, v: np.corrcoef(x, rowvar=False), 30),
        (lambda x, v: np.histogram2d(v, v * v, 4)[0].numpy(), 100),
        (lambda x, v: np.nanargmax(v).item(), 10),
        (lambda x, v: np.add.reduceat(v, [0, 100, 20_000]).numpy(), 10),
        (lambda x, v: np.linalg.svd(x, full_matrices=False), 30),
        (lambda x, v: np.linalg.lstsq(x, v), 40),
        (lambda x, v: np.polyfit(v, x, 2), 80),
    ],
)
def test_traffic_does_not_grow_with_the_rows(mesh, call, most_numbers):
    x, v = (sw.shard_tensor(sample(shape), mesh, [Shard(0)]) for shape in ((ROWS, 3), ROWS))
    with without_fallback(), sw.comm_log() as log:
        call(x, v)
    assert log.bytes_received <= 8 * most_numbers


def test_a_large_table_is_not_gathered_silently(mesh):
    table = sw.arange(2**17 + 1.0, mesh, [Shard(0)])
    with without_fallback(), pytest.raises(sw.ShardwiseError, match=r"digitize.*over the limit"):
        np.digitize(table, table)


def test_a_grid_has_one_layout(mesh):
    x = sw.linspace(0, 1, 9, mesh, [Shard(0)])
    with without_fallback():
        assert [grid.placements for grid in np.meshgrid(x, x)] == [(Shard(0),)] * 2


def test_every_rule_takes_where_and_initial_if_numpy_does():
    def lacks(function, handler, name):
        own = inspect.signature(handler).parameters
        is_open = any(parameter.kind is parameter.VAR_KEYWORD for parameter in own.values())
        return name in inspect.signature(function).parameters and name not in own and not is_open

    in_python = {f: h for f, h in HANDLERS.items() if inspect.isfunction(getattr(f, "__wrapped__", None))}
    assert np.nanmax in in_python
    assert not [(f, name) for f, h in in_python.items() for name in ("where", "initial") if lacks(f, h, name)]


def test_tensors_lack_only_the_methods_that_the_page_names():
    lacking = {name for name in dir(np.ndarray) if name[0] != "_" and not hasattr(sw.DistTensor, name)}
    page = (Path(__file__).parents[2] / "docs" / "functions.md").read_text()
    named = re.findall(r"`(\w+)`", page[page.index("A tensor has the methods") : page.index("`x.flat")])
    assert lacking - {"itemset", "newbyteorder", "ptp", "tostring"} == set(named)


def test_compiling_changes_no_result(mesh):
    def step(x, v):
        np.fill_diagonal(x := x.copy(), v[0])
        smooth = np.convolve(np.gradient(v), [1, 2, 1], "same")
        windows = np.lib.stride_tricks.sliding_window_view(np.tile(v, 2), 3).max(1)
        return smooth + np.interp(v, [0, 1], [1, 3]), windows, np.cov(x.T), np.linalg.lstsq(x, v)[0]

    compiled = sw.compile(step)
    for scale in (1, 2):
        arrays = [scale * ARRAYS[name] for name in "mv"]
        with without_fallback():
            found = compiled(*(sw.shard_tensor(array, mesh, [Shard(0)]) for array in arrays))
        assert_alike(found, step(*arrays))
