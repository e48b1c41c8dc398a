import numpy as np

from tests.op_table.harness import Row, bools, integers, real

M, T, V = real(5, 3), real(3, 2, 5), real(7)
IDS = integers(2, 3, low=-5, high=5)


def variants(array, **functions):
    return [Row(name.replace("_", " "), function, array, layouts=4) for name, function in functions.items()]


def assigned(key):
    def assign(x, value):
        x = x.copy()
        x[key] = value
        return x

    return assign


def unpack_and_use_two(x):
    first, _, last = x
    return first * last


ROWS = [
    Row("flatten", lambda x: x.reshape(-1), M),
    Row("split heads", lambda x: x.reshape(2, 3, 2), real(2, 6)),
    Row("reshape across axes", lambda x: x.reshape(3, 5), M),
    Row("reshape an empty tensor", lambda x: x.reshape(3, 0, 2), real(0, 3), layouts=4),
    Row("reshape with ones", lambda x: x.reshape(1, 3, 1, 2), real(1, 6, 1), layouts=8),
    Row("transpose", lambda x: x.transpose(2, 0, -2), T),
    Row("broadcast_to", lambda x: np.broadcast_to(x, (2, 5, 3)), real(5, 1)),
    Row("broadcast_arrays", np.broadcast_arrays, real(5, 1), real(3), layouts=3),
    Row("tril", lambda x: np.tril(x, -1), M),
    *variants(
        T,
        triu=lambda x: np.triu(x, 1),
        swapaxes=lambda x: x.swapaxes(0, -1),
        moveaxis=lambda x: np.moveaxis(x, (0, 1), (-1, 0)),
        expand_and_squeeze=lambda x: np.expand_dims(x, (0, 2)).squeeze(0),
        fortran_order=lambda x: x.reshape(6, 5, order="F"),
        matrix_transpose=lambda x: x.mT,
        flip=lambda x: np.flip(x, (0, 2)),
        roll_flat=lambda x: np.roll(x, 4),
        integer_index=lambda x: x[1, :, -2],
    ),
    *variants(V, triu_of_a_vector=np.triu, atleast_2d=np.atleast_2d, flip_a_vector=np.flip),
    Row("concatenate", lambda x, y: np.concatenate([x, y, x]), M, real(2, 3)),
    Row("concatenate two dtypes", lambda x, y: np.concatenate([x, y], 1), M, integers(5, 2), layouts=6),
    Row("concatenate a plain array", lambda x: np.concatenate([M, x], -1), M, layouts=6),
    Row("stack", lambda x, y: np.stack([x, y], -1), M, real(5, 3, seed=1), layouts=6),
    Row("stack 0-D tensors", lambda x, y: np.stack([x, y]), real(), real(seed=1)),
    Row(
        "the named stacks",
        lambda x: (np.vstack([x, x]), np.hstack([x, x]), np.column_stack([x, x])),
        V,
        layouts=3,
    ),
    Row("split", lambda x: np.split(x, [1, 4]), M),
    Row("unstack", lambda x: np.unstack(x, axis=1), M),
    Row("unpack and use two", unpack_and_use_two, real(3, 5, 2)),
    Row("unstack a vector", np.unstack, real(3)),
    Row("roll", lambda x: np.roll(x, (2, -1), (0, 1)), M),
    Row("pad", lambda x: np.pad(x, ((2, 1), (0, 3))), M),
    *variants(
        M,
        split_and_use_one=lambda x: np.split(x, 3, axis=1)[1],
        array_split=lambda x: np.array_split(x, 3),
        split_with_overlap=lambda x: np.split(x, [4, 2]),
        pad_with_values=lambda x: np.pad(x, (1, 2), constant_values=((1, 2), (3, 4))),
        **{
            f"pad_{mode}": lambda x, mode=mode: np.pad(x, (4, 6), mode)
            for mode in ("edge", "wrap", "reflect", "symmetric")
        },
        diff_past_the_end=lambda x: np.diff(x, 4),
        diff_with_ends=lambda x: np.diff(x, axis=0, prepend=2, append=M[:2]),
    ),
    Row("diff", lambda x: np.diff(x, axis=0), M),
    Row("second diff between zeros", lambda x: np.diff(x, 2, 0, prepend=0, append=0), real(17, 3)),
    Row("third diff after a zero", lambda x: np.diff(x, 3, prepend=0), V),
    Row("diff of bools", lambda x: np.diff(x, 2), bools(2, 9), layouts=4),
    Row("slice", lambda x: x[::-2, 1:], M),
    Row("two slices of one tensor", lambda x: x[1:] * x[:-1] + x[0], M),
    Row("assign to a slice", assigned(np.s_[1::2, ::-1]), M, real(2, 3)),
    Row("assign with broadcasting", assigned(np.s_[1:]), M, real(3), layouts=6),
    Row("take", lambda x, ids: np.take(x, ids, axis=0), M, IDS),
    Row("take with wrapping", lambda x, ids: np.take(x, ids, axis=1, mode="wrap"), M, IDS, layouts=4),
    Row("take_along_axis", lambda x, ids: np.take_along_axis(x, ids, 0), M, IDS),
    Row("assign at indices", assigned([4, 0, 4]), M, real(3, 3)),
    Row("mask", lambda x: x[M > 0], M),
    Row("assign under a mask", assigned(M[:, 0] > 0), M, real((M[:, 0] > 0).sum(), 3)),
    Row("the conj method keeps bools", lambda x: x.conj(), bools(3), layouts=1),
    Row("nonzero", np.nonzero, bools(5, 3)),
]
