"""What Paddle's cases do not reach: gradients, uneven shapes, partial inputs, nesting and errors."""

import itertools
import random

import pytest

import shardwise as sw
from shardwise import DistAttr, TensorSpec
from shardwise.comm.plan import reshard_cost
from shardwise.rules import Signature, SpmdInfo, get_rule, register_rule
from shardwise.rules.rule import RULES
from tests.rules.reference import assert_gradient_sound, assert_sound, run_whole, whole_inputs
from tests.simulation import grid_mesh
from tests.support import all_layouts

MESH = grid_mesh((2, 2))
FUSED = "fused_linear_param_grad_add"


def spec(shape, mapping=None, partial=(), dtype="float32"):
    return TensorSpec(shape, DistAttr(MESH, mapping or [-1] * len(shape), partial), dtype)


def attr(mapping, partial=()):
    return DistAttr(MESH, mapping, partial)


def matmul_problems():
    shapes = [
        ((3, 4), (4, 2)),
        ((4,), (4,)),
        ((4,), (2, 4, 3)),
        ((2, 3, 4), (4,)),
        ((2, 3, 2), (2, 3)),
        ((2, 1, 2, 3), (3, 3, 1)),
    ]
    for (x, y), trans_x, trans_y in itertools.product(shapes, (False, True), (False, True)):
        stored = [(*s[:-2], *s[:-3:-1]) if swap else s for s, swap in ((x, trans_x), (y, trans_y))]
        yield "matmul", stored, {"trans_x": trans_x, "trans_y": trans_y}


PROBLEMS = [
    *matmul_problems(),
    ("embedding", [(3, 2), (5, 3)], {}),
    ("embedding", [(7,), (3, 2)], {"padding_idx": 2}),
    ("embedding", [(), (5, 3)], {}),
    ("add_n", [(3, 2)] * 3, {}),
    ("add", [(3, 1, 2), (3, 1)], {}),
    ("multiply", [(3, 2), (2,)], {}),
    ("sum", [(3, 2, 3)], {"axis": (0, 2)}),
    (FUSED, [(2, 3, 2), (2, 3, 3), (2, 3), (3,)], {}),
    (FUSED, [(3, 2), (3, 3), (2, 3), None], {"has_bias": False}),
    (FUSED, [(3, 2), (3, 3), None, None], {}),
]


def random_specs(shapes, rng, mesh=MESH):
    return [s if s is None else TensorSpec(s, rng.choice(list(all_layouts(mesh, len(s))))) for s in shapes]


def result_shapes(name, shapes, attrs):
    return [getattr(out, "shape", None) for out in run_whole(name, whole_inputs(name, shapes), attrs)]


@pytest.mark.parametrize(("name", "shapes", "attrs"), PROBLEMS, ids=str)
def test_all_three_answers_are_sound_for_any_layouts(name, shapes, attrs):
    rule, rng = get_rule(name), random.Random(str((name, shapes, attrs)))
    for _ in range(10 if name == "matmul" else 30):
        inputs = random_specs(shapes, rng)
        outputs = random_specs(result_shapes(name, shapes, attrs), rng)
        assert_sound(name, shapes, attrs, rule.infer_forward(inputs, **attrs))
        assert_sound(name, shapes, attrs, rule.infer_backward(inputs, outputs, **attrs))
        assert_gradient_sound(name, shapes, attrs, rule.infer_grad(inputs, outputs, **attrs))


def test_the_simulation_rejects_wrong_answers():
    forgets_the_sum = SpmdInfo([attr([-1, 0]), attr([0, -1])], [attr([-1, -1])])
    with pytest.raises(AssertionError):
        assert_sound("matmul", [(3, 4), (4, 2)], {}, forgets_the_sum)
    rows, whole = attr([0, -1]), attr([-1, -1])
    with pytest.raises(AssertionError):
        assert_gradient_sound("matmul", [(3, 4), (4, 2)], {}, SpmdInfo([rows, whole, rows], [rows, whole]))


def test_gradients_of_a_data_and_column_parallel_product():
    info = get_rule("matmul").infer_grad(
        [spec((4, 6, 8), [0, -1, -1]), spec((8, 2), [-1, 1])], [spec((4, 6, 2), [0, -1, 1])]
    )
    assert info.inputs == [attr([0, -1, -1]), attr([-1, 1]), attr([0, -1, 1])]
    assert info.outputs == [attr([0, -1, -1], [1]), attr([-1, 1], [0])]


def test_the_gradient_stays_split_when_the_forward_pass_resharded():
    rule, inputs = get_rule("matmul"), [spec((64, 8), [0, -1]), spec((8, 4), [-1, 0])]
    forward = rule.infer_forward(inputs)
    info = rule.infer_grad(inputs, [TensorSpec((64, 4), forward.outputs[0])])
    assert (
        info.inputs == [*forward.inputs, *forward.outputs] == [attr([0, -1]), attr([-1, -1]), attr([0, -1])]
    )
    assert info.outputs == [attr([0, -1]), attr([-1, -1], [0])]


def test_backward_matmul_with_a_vector():
    info = get_rule("matmul").infer_backward([spec((4,)), spec((6, 4, 2))], [spec((6, 2), [0, 1])])
    assert info.inputs == [attr([-1]), attr([0, -1, 1])]


def test_backward_add_n():
    info = get_rule("add_n").infer_backward([[spec((4, 2))] * 3], [spec((4, 2), [[1, 0], -1])])
    assert info == SpmdInfo([[attr([[1, 0], -1])] * 3], [attr([[1, 0], -1])])


def test_a_row_sharded_table_with_padding():
    inputs = [spec((6,), [0], dtype="int64"), spec((8, 4), [1, -1])]
    info = get_rule("embedding").infer_forward(inputs, padding_idx=3)
    assert info == SpmdInfo([attr([0]), attr([1, -1])], [attr([0, -1], [1])])


def test_one_axis_sharded_two_ways():
    info = get_rule("add_n").infer_forward([[spec((8,), [0]), spec((8,), [1])]])
    assert info.inputs[0][0] is info.inputs[0][1] is info.outputs[0]
    assert info.outputs[0].sharded_dims


def test_answers_keep_the_nesting_and_the_gaps():
    x, rows = spec((4, 2), [0, 1]), attr([0, -1])
    inputs, outputs = [x, [x], None, [x, None, x], []], [[x], None, x]
    rule = get_rule("default_data_parallel")
    expected = SpmdInfo([rows, [rows], None, [rows, None, rows], []], [[rows], None, rows])
    assert rule.infer_forward(inputs, outputs) == rule.infer_backward(inputs, outputs) == expected
    assert rule.infer_grad(inputs, outputs) == SpmdInfo(expected.inputs + expected.outputs, expected.inputs)
    whole = attr([-1, -1])
    assert get_rule("replicated").infer_grad([[x], None], [x]) == SpmdInfo(
        [[whole], None, whole], [[whole], None]
    )


def test_absent_accumulators_may_be_left_out():
    x, rule = spec((4, 2), [0, -1]), get_rule(FUSED)
    assert rule.infer_forward([x, x], has_bias=False) == SpmdInfo([x.attr] * 2, [attr([-1, -1], [0]), None])
    info = rule.infer_grad([x, x], [spec((2, 2)), spec((2,))])
    assert info == SpmdInfo([x.attr, x.attr, attr([-1, -1]), attr([-1])], [x.attr, x.attr])


def test_a_broadcast_input_of_a_data_parallel_op_has_a_partial_gradient():
    batch = spec((4, 2), [0, -1])
    info = get_rule("default_data_parallel").infer_grad([batch, spec((1, 2)), spec(())], [batch])
    assert info.outputs == [batch.attr, attr([-1, -1], [0]), attr([], [0])]


@pytest.mark.parametrize(
    ("name", "inputs", "owed"),
    [
        ("add", [spec((4,), None, [0]), spec((4,), None, [0])], [0]),
        ("add", [spec((4,), None, [0, 1]), spec((4,), None, [1])], [1]),
        ("add", [spec((4,), None, [0]), spec((4,))], []),
        ("add", [spec((4,), None, {0: "max"}), spec((4,), None, {0: "max"})], []),
        ("multiply", [spec((4,), None, [0]), spec((4,))], [0]),
        ("multiply", [spec((4,), None, [0]), spec((4,), None, [1])], [0, 1]),
        ("multiply", [spec((4,), None, [0]), spec((9, 4))], []),
        ("multiply", [spec((4,), None, [0], "int8"), spec((4,), None, (), "int64")], []),
        ("matmul", [spec((4, 8), None, [0]), spec((8, 2))], [0]),
        ("matmul", [spec((4, 8), None, [0]), spec((8, 64))], []),
        ("exp", [spec((4,), None, [0])], []),
    ],
)
def test_a_partial_passes_only_where_it_is_right_and_no_dearer(name, inputs, owed):
    assert list(get_rule(name).infer_forward(inputs).outputs[0].partial) == owed


def matmul_bytes(inputs, x, y, out):
    result = TensorSpec((inputs[0].shape[0], inputs[1].shape[1]), out)
    return reshard_cost(inputs[0], x) + reshard_cost(inputs[1], y) + reshard_cost(result, out.reduced())


@pytest.mark.parametrize(("m", "k", "n"), [(64, 8, 4), (4, 64, 8), (12, 4, 64)])
def test_a_conflict_is_settled_with_the_fewest_bytes(m, k, n):
    every_way = [
        (attr([rows, inner]), attr([inner, columns]), attr([rows, columns], inner))
        for rows, inner, columns in (layout.dims_mapping for layout in all_layouts(MESH, 3, None))
    ]
    for x, y in itertools.product(all_layouts(MESH, 2, None), repeat=2):
        inputs = [TensorSpec((m, k), x), TensorSpec((k, n), y)]
        info = get_rule("matmul").infer_forward(inputs)
        if reshard_cost(inputs[0], info.inputs[0]) + reshard_cost(inputs[1], info.inputs[1]):
            # A mesh dim that no input uses stays free for the user.
            in_use = {*x.sharded_dims, *y.sharded_dims}
            ways = [way for way in every_way if {*way[0].sharded_dims, *way[1].sharded_dims} <= in_use]
            fewest = min(matmul_bytes(inputs, *way) for way in ways)
            assert matmul_bytes(inputs, *info.inputs, *info.outputs) == fewest, (x, y)


def test_many_disputed_mesh_dims():
    mesh, shapes = grid_mesh((2, 1, 2, 1, 2)), [(3, 4), (4, 5)]
    x, y = DistAttr(mesh, [[0, 1, 2], [3, 4]]), DistAttr(mesh, [[2, 0], [4, 1]], [3])
    info = get_rule("matmul").infer_forward([TensorSpec(shapes[0], x), TensorSpec(shapes[1], y)])
    assert_sound("matmul", shapes, {}, info)


@pytest.fixture
def own_rules():
    before = set(RULES)
    yield
    for name in set(RULES) - before:
        del RULES[name]


def test_users_add_rules(own_rules):
    register_rule("bilinear", "bi,oij,bj->bo", whole="j")
    info = get_rule("bilinear").infer_forward([spec((4, 6), [0, 1]), spec((2, 6, 8)), spec((4, 8))])
    assert info == SpmdInfo([attr([0, 1]), attr([-1, 1, -1]), attr([0, -1])], [attr([0, -1], [1])])
    rule = register_rule("scan", lambda x, *, axis: Signature.along([x], [axis]))
    assert rule.infer_forward([spec((4, 4), [0, -1])], axis=0).outputs == [attr([-1, 0])]
    with pytest.raises(ValueError, match="exists already"):
        register_rule("scan", "i->i")


ELSEWHERE = TensorSpec((4,), DistAttr(grid_mesh((4,)), [0]))


@pytest.mark.parametrize(
    ("ask", "message"),
    [
        (lambda: get_rule("matmull"), "did you mean 'matmul'"),
        (lambda: get_rule("matmul").infer_forward([spec((2, 3)), spec((4, 5))]), r"\(2, 3\) and \(4, 5\)"),
        (lambda: get_rule("matmul").infer_forward([spec(()), spec((4,))]), "at least one axis"),
        (lambda: get_rule("matmul").infer_forward([spec((4,))]), "missing a required argument"),
        (lambda: get_rule("matmul").infer_forward([spec((4,))] * 2, transpose=True), "transpose"),
        (lambda: get_rule("matmul").infer_forward([spec((4,)), ELSEWHERE]), "different meshes"),
        (lambda: get_rule("matmul").infer_forward([spec((4,)), 4]), "takes TensorSpecs"),
        (lambda: get_rule("matmul").infer_forward(spec((4,))), "list of"),
        (lambda: get_rule("matmul").infer_backward([spec((4,))] * 2, [spec((4,))]), "outputs have shapes"),
        (lambda: get_rule("add_n").infer_forward([[spec((4,)), spec((2,))]]), "one shape"),
        (lambda: get_rule("add_n").infer_forward([[]]), "at least one"),
        (lambda: register_rule("broken", "ij->k").infer_forward([spec((2, 2))]), "output axis 'k'"),
    ],
)
def test_errors_name_the_cause(ask, message, own_rules):
    with pytest.raises(sw.ShardwiseError, match=message):
        ask()
