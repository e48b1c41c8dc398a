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
# Parsing the headers costs as much as checking some dozens of kernels.
_BATCH = 100


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")


def noted(ours):
    notes = (json.loads(path.read_text()) for path in sorted(driver.KERNELS.iterdir()))
    return [note for note in notes if ("#include <cupy/" not in note["source"]) == ours]


def grouped(notes, key):
    groups = collections.defaultdict(list)
    for note in notes:
        groups[key(note), str(note["options"]), str(note["how"])].append(note)
    return list(groups.values())


def own_share(jobs):
    return sorted(jobs, key=len)[sw.rank() :: sw.world_size()]


def build(notes, source, *options):
    names = [note["name"] for note in notes if note["name"]]
    try:
        driver.compile_now(
            source, (*notes[0]["options"], *options), name_expressions=names or None, **notes[0]["how"]
        )
    except driver.cupy.cuda.compiler.CompileException as error:
        error.add_note(f"for {notes[0]['test']}")
        raise


def test_our_kernels_compile_for_an_h100():
    """To machine code, with all instances of a source's templates in one go."""
    notes = noted(ours=True)
    sources = "".join(path.read_text() for path in launch.SOURCES.glob("*.cu"))
    asked_for = {(note["name"] or "").partition("<")[0] for note in notes}
    assert not set(re.findall(r"__global__ void (\w+)", sources)) - asked_for
    for group in own_share(grouped(notes, lambda note: note["source"])):
        build(group, group[0]["source"])


def check_together(notes):
    """As one source, each in a namespace. If that fails, in halves; a single one as CuPy would."""
    if len(notes) == 1:
        return build(notes, notes[0]["source"])
    parts = _INCLUDE.findall(notes[0]["source"])
    for at, note in enumerate(notes):
        body = _INCLUDE.sub("", note["source"]).replace('extern "C"', "")
        macros = set(re.findall(r"#define (\w+)", body))
        parts += [f"namespace kernel{at} {{", body, "}", *(f"#undef {macro}" for macro in macros)]
    try:
        build(notes, "\n".join(parts), "--fdevice-syntax-only")
    except driver.cupy.cuda.compiler.CompileException:
        check_together(notes[: len(notes) // 2])
        check_together(notes[len(notes) // 2 :])


def test_the_kernels_that_cupy_writes_for_us_pass_the_compilers_checks():
    """There are thousands, so NVRTC only checks their types, which is where a wrong dtype shows."""
    notes = noted(ours=False)
    assert len(notes) > 1000
    groups = grouped(
        notes,
        lambda note: (
            *dict.fromkeys(map(str.strip, _INCLUDE.findall(note["source"]))),
            note["name"] and note["source"],
        ),
    )
    batches = [group[at : at + _BATCH] for group in groups for at in range(0, len(group), _BATCH)]
    for batch in own_share(batches):
        if batch[0]["name"]:
            build(batch, batch[0]["source"], "--fdevice-syntax-only")
        else:
            check_together(batch)


def test_one_wrong_type_in_a_batch_is_found():
    good = next(note for note in noted(ours=False) if "cupy_copy__float32_float32(" in note["source"])
    bad = {
        **good,
        "source": good["source"].replace("typedef float in0_type", "typedef complex<float> in0_type"),
    }
    with pytest.raises(driver.cupy.cuda.compiler.CompileException, match="no suitable conversion"):
        check_together([good, bad, good])
