"""NVRTC compiles every kernel that the other tests here have asked for. The ranks share the work."""

import collections
import json
import re

import pytest

import shardwise as sw
from shardwise.kernels.cuda import launch
from tests.real_cupy import driver

pytestmark = pytest.mark.ranks(3, timeout=1800)

_INCLUDE = re.compile(r"^\s*#include .*$", re.M)
_COMMON = (launch.SOURCES / "common.cuh").read_text()
# Starting NVRTC and parsing the headers costs as much as checking some dozens of kernels.
_BATCH = 100


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")


def noted(author):
    """The kernels that are "written" by hand, "generated" by sw.compile, or written by "cupy"."""
    notes = (json.loads(path.read_text()) for path in sorted(driver.KERNELS.iterdir()))
    return [note for note in notes if author_of(note["source"]) == author]


def author_of(source):
    return "cupy" if "#include <cupy/" in source else "written" if source.startswith(_COMMON) else "generated"


def grouped(notes, key):
    groups = collections.defaultdict(list)
    for note in notes:
        groups[key(note), str(note["options"]), str(note["how"])].append(note)
    return list(groups.values())


def own_share(jobs):
    return sorted(jobs, key=len)[sw.rank() :: sw.world_size()]


def build(note, source, names, *options):
    try:
        driver.compile_now(
            source, (*note["options"], *options), name_expressions=names or None, **note["how"]
        )
    except driver.cupy.cuda.compiler.CompileException as error:
        error.add_note(f"for {note['test']}")
        raise


def build_together(notes, option):
    """As one source, each in a namespace. If that fails, in halves; a single one as CuPy would."""
    first, names = notes[0], [f"kernel{at}::{note['name']}" for at, note in enumerate(notes) if note["name"]]
    if len(notes) == 1:
        return build(first, first["source"], names and [first["name"]])
    parts = _INCLUDE.findall(first["source"])
    for at, note in enumerate(notes):
        body = _INCLUDE.sub("", note["source"]).replace('extern "C"', "")
        macros = set(re.findall(r"#define (\w+)", body))
        parts += [f"namespace kernel{at} {{", body, "}", *(f"#undef {macro}" for macro in macros)]
    try:
        build(first, "\n".join(parts), names, option)
    except driver.cupy.cuda.compiler.CompileException:
        build_together(notes[: len(notes) // 2], option)
        build_together(notes[len(notes) // 2 :], option)


def build_in_batches(notes, option):
    assert len(notes) > _BATCH
    groups = grouped(
        notes, lambda note: tuple(dict.fromkeys(map(str.strip, _INCLUDE.findall(note["source"]))))
    )
    for batch in own_share(
        [group[at : at + _BATCH] for group in groups for at in range(0, len(group), _BATCH)]
    ):
        build_together(batch, option)


def test_our_written_kernels_compile_for_an_h100():
    """With all instances of a source's templates in one go."""
    notes = noted("written")
    sources = "".join(path.read_text() for path in launch.SOURCES.glob("*.cu"))
    asked_for = {note["name"].partition("<")[0] for note in notes}
    assert not set(re.findall(r"__global__ void (\w+)", sources)) - asked_for
    for group in own_share(grouped(notes, lambda note: note["source"])):
        build(group[0], group[0]["source"], [note["name"] for note in group])


def test_generated_loops_compile_for_an_h100():
    """To machine code, but unoptimized, which takes a third of the time."""
    build_in_batches(noted("generated"), "--Ofast-compile=max")


def test_the_kernels_that_cupy_writes_for_us_pass_the_compilers_checks():
    """There are thousands, so NVRTC only checks their types, which is where a wrong dtype shows."""
    build_in_batches(noted("cupy"), "--fdevice-syntax-only")


def test_one_wrong_type_in_a_batch_is_found():
    good = next(note for note in noted("cupy") if "cupy_copy__float32_float32(" in note["source"])
    bad = {
        **good,
        "source": good["source"].replace("typedef float in0_type", "typedef complex<float> in0_type"),
    }
    with pytest.raises(driver.cupy.cuda.compiler.CompileException, match="no suitable conversion"):
        build_together([good, bad, good], "--fdevice-syntax-only")
