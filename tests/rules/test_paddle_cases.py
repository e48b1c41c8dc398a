"""Our rules beside Paddle's; cases/README.md describes the data."""

import itertools
import json
import lzma
from pathlib import Path

import pytest

import shardwise as sw
from shardwise.comm.plan import reshard_cost
from tests.rules.reference import assert_sound, run_whole, whole_inputs
from tests.simulation import grid_mesh

FILES = {path.name.split(".")[0]: path for path in sorted(Path(__file__).with_name("cases").glob("*.xz"))}
FUSED = "fused_linear_param_grad_add"


def translated(case):
    """Paddle's options in our spelling."""
    name, attrs = case["rule"], case["attrs"]
    if name == "embedding":
        return {**attrs, "padding_idx": None if attrs["padding_idx"] == -1 else attrs["padding_idx"]}
    if name == "sum":
        return {"axis": tuple(attrs["axis"]) or None, "keepdims": attrs["keepdim"]}
    if name == "layer_norm":
        return {"eps": attrs["epsilon"], "axis": attrs["begin_norm_axis"]}
    if name == "transpose":
        return {"axes": attrs["perm"]}
    if name == "reshape":
        return {"shape": [n or case["inputs"][0]["shape"][axis] for axis, n in enumerate(attrs["shape"])]}
    if name == "split":
        return {"indices_or_sections": [*itertools.accumulate(attrs["sections"])][:-1], "axis": attrs["axis"]}
    return attrs


def layouts_of(case, entries):
    mesh = grid_mesh(case["mesh"])
    return [
        None
        if case["rule"] == FUSED and not entry["dims_mapping"]
        else sw.DistAttr(mesh, entry["dims_mapping"], entry["partial"])
        for entry in entries
    ]


def specs_of(case, entries):
    pairs = zip(entries, layouts_of(case, entries), strict=True)
    return [attr and sw.TensorSpec(entry["shape"], attr) for entry, attr in pairs]


def answered(name, status):
    """Each case, with its inputs, its outputs (if it has any) and our answer."""
    rule = sw.rules.get_rule(name)
    for case in map(json.loads, lzma.decompress(FILES[name].read_bytes()).splitlines()):
        if case["status"] in status:
            infer = rule.infer_forward if case["direction"] == "forward" else rule.infer_backward
            inputs, outputs = specs_of(case, case["inputs"]), specs_of(case, case.get("outputs", ()))
            yield case, inputs, outputs, infer(inputs, outputs or None, **translated(case))


def test_all_files_are_there():
    assert len(FILES) == 14


@pytest.mark.parametrize("name", FILES)
def test_layouts_that_do_not_conflict_carry_through_as_in_paddle(name):
    for case, _, _, info in answered(name, ["exact"]):
        assert info.inputs == layouts_of(case, case["expect"]["inputs"]), case
        assert info.outputs == layouts_of(case, case["expect"]["outputs"]), case


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_conflicts_get_a_sound_answer(name):
    for case, inputs, outputs, info in answered(name, ["tie", "unsound"]):
        shapes = [spec and spec.shape for spec in inputs]
        try:
            assert_sound(name, shapes, translated(case), info, [spec.shape for spec in outputs])
        except (AssertionError, ValueError) as error:
            pytest.fail(f"{info} is not sound for {case}: {error}")


@pytest.mark.slow
@pytest.mark.parametrize("name", FILES)
def test_no_tie_moves_more_bytes_than_in_paddle(name):
    for case, inputs, outputs, info in answered(name, ["tie"]):
        if name == "concat" and any(spec.attr.partial for spec in inputs):
            continue  # Paddle scatters the sum over some axis. We shard nothing unasked.
        given, shapes = inputs, []
        ours, theirs = info.inputs, layouts_of(case, case["expect"]["inputs"])
        results = [info.outputs, layouts_of(case, case["expect"]["outputs"])]
        if case["direction"] == "backward":
            given, (ours, theirs) = [spec.with_attr(spec.attr.reduced()) for spec in outputs], results
        elif any(attr and attr.partial for attr in itertools.chain(*results)):
            arrays = whole_inputs(name, [spec and spec.shape for spec in inputs])
            shapes = [getattr(result, "shape", None) for result in run_whole(name, arrays, translated(case))]
        costs = [
            sum(reshard_cost(spec, attr) for spec, attr in zip(given, wanted, strict=True) if spec)
            + sum(
                reshard_cost(sw.TensorSpec(shape, attr), attr.reduced())
                for shape, attr in zip(shapes, made, strict=False)
                if attr
            )
            for wanted, made in zip((ours, theirs), results, strict=True)
        ]
        assert costs[0] <= costs[1], f"{case}: {info}"
