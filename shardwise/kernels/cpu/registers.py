"""Tiles of sums and squares to pack, in registers. LLVM splits those that a processor has no room for."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shardwise.backend.devices import Array
from shardwise.kernels.cpu.jit import inlined
from shardwise.kernels.cpu.simd import (
    SINGLES,
    WIDTH,
    call_llvm,
    intrinsic,
    load,
    load_full,
    pointer_at,
    repeated,
    store,
)

ROWS = 6
HALF = WIDTH // 2
"""The floats in one of AVX2's registers."""

_INDEX = ir.IntType(64)


def _past(builder: Any, pointer: Any, elements: int, lanes: int = WIDTH) -> Any:
    """The vector that starts so many floats later."""
    first = builder.bitcast(pointer, ir.FloatType().as_pointer())
    vector = ir.VectorType(ir.FloatType(), lanes)
    return builder.bitcast(builder.gep(first, [_INDEX(elements)]), vector.as_pointer())


def _row_pointers(context: Any, builder: Any, kinds: Any, values: Any, count: int) -> list[Any]:
    """`values` are a matrix, a first row and a column."""
    matrix, first, at = values
    rows = (builder.add(first, first.type(row)) for row in range(count))
    return [pointer_at(context, builder, types.none(*kinds), (matrix, row, at)) for row in rows]


def tile_of(columns: int, left_strides: tuple[int, int]) -> tuple[Any, Any]:
    """`zero_tile` and `add_outer` for a tile of ROWS x `columns`. The strides count elements."""
    starts = range(0, columns, WIDTH)
    kind = types.UniTuple(SINGLES, ROWS * len(starts))

    @intrinsic
    def zero_tile(_: Any) -> Any:
        return kind(), lambda context, *_: context.get_value_type(kind)(None)

    @intrinsic
    def add_outer(_: Any, tile: Any, left: Any, right: Any, k: Any) -> Any:
        """tile + outer(left[:ROWS, k], right[k]), where `right` is dense."""

        def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
            def start(array: Any, value: Any, stride: int) -> Any:
                data = context.make_array(array)(context, builder, value).data
                return builder.gep(data, [builder.mul(values[3], _INDEX(stride))])

            sums = cgutils.unpack_tuple(builder, values[0])
            column, row = start(left, values[1], left_strides[1]), start(right, values[2], columns)
            parts = [builder.load(_past(builder, row, at), align=1) for at in starts]
            for i in range(ROWS):
                factor = repeated(builder, builder.load(builder.gep(column, [_INDEX(i * left_strides[0])])))
                for n, part in enumerate(parts, i * len(parts)):
                    sums[n] = call_llvm(builder, "fmuladd", factor, part, sums[n])
            return context.make_tuple(builder, kind, sums)

        return kind(tile, left, right, types.intp), lower

    return zero_tile, add_outer


@intrinsic
def store_tile(_: Any, out: Any, row: Any, at: Any, tile: Any, adds: Any) -> Any:
    """Write the tile at (row, at), or add it there. All of it must lie inside `out`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = _row_pointers(context, builder, signature.args[:3], values[:3], ROWS)
        places = [
            _past(builder, first, at) for first in rows for at in range(0, tile.count // ROWS * WIDTH, WIDTH)
        ]
        sums = cgutils.unpack_tuple(builder, values[3])
        with builder.if_else(values[4]) as (adding, writing):
            with adding:
                for place, value in zip(places, sums, strict=True):
                    builder.store(builder.fadd(builder.load(place, align=1), value), place, align=1)
            with writing:
                for place, value in zip(places, sums, strict=True):
                    builder.store(value, place, align=1)
        return context.get_dummy_value()

    return types.none(out, types.intp, types.intp, tile, types.boolean), lower


@inlined
def store_clipped(out: Array, i: int, j: int, tile: Any, adds: bool, spare: Array) -> None:
    """`store_tile`, for a tile that may cross the edges of `out`. `spare` has room for one."""
    columns = len(tile) // ROWS * WIDTH
    if i + ROWS <= out.shape[0] and j + columns <= out.shape[1]:
        store_tile(out, i, j, tile, adds)
        return
    store_tile(spare, 0, 0, tile, False)
    for row in range(min(ROWS, len(out) - i)):
        for at in range(j, min(j + columns, out.shape[1]), WIDTH):
            sums = load_full(spare, row, at - j)
            store(out[i + row], at, load(out[i + row], at, 0) + sums if adds else sums)


@intrinsic
def transpose_square(_: Any, out: Any, i: Any, j: Any, x: Any, row: Any, at: Any) -> Any:
    """The WIDTH x WIDTH square of `out` at (i, j) gets the transpose of that of `x` at (row, at)."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sources = _row_pointers(context, builder, signature.args[3:], values[3:], WIDTH)
        rows, half = [builder.load(source, align=1) for source in sources], WIDTH // 2
        zipped = [[first + lane // 2 + lane % 2 * WIDTH for lane in range(WIDTH)] for first in (0, half)]
        picks = [ir.VectorType(ir.IntType(32), WIDTH)(lanes) for lanes in zipped]
        # Interleaving the two halves turns an element's index by one bit, so log2(WIDTH) turns transpose.
        for _ in range(WIDTH.bit_length() - 1):
            rows = [builder.shuffle_vector(rows[n], rows[n + half], p) for n in range(half) for p in picks]
        targets = _row_pointers(context, builder, signature.args[:3], values[:3], WIDTH)
        for target, value in zip(targets, rows, strict=True):
            builder.store(value, target, align=1)
        return context.get_dummy_value()

    return types.none(out, types.intp, types.intp, x, types.intp, types.intp), lower


@intrinsic
def move_half_square(_: Any, out: Any, i: Any, j: Any, x: Any, row: Any, at: Any, flipped: Any) -> Any:
    """The same for HALF x HALF, transposed only if `flipped`. The rows of `out` are written in order."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        sources = _row_pointers(context, builder, signature.args[3:6], values[3:6], HALF)
        targets = _row_pointers(context, builder, signature.args[:3], values[:3], HALF)

        def write(rows: list[Any]) -> None:
            for target, value in zip(targets, rows, strict=True):
                builder.store(value, _past(builder, target, 0, HALF), align=1)

        with builder.if_else(values[6]) as (transposing, copying):
            with transposing:
                write([*_four_columns(builder, sources, 0), *_four_columns(builder, sources, 4)])
            with copying:
                write([builder.load(_past(builder, source, 0, HALF), align=1) for source in sources])
        return context.get_dummy_value()

    return types.none(out, types.intp, types.intp, x, types.intp, types.intp, types.boolean), lower


def _four_columns(builder: Any, rows: list[Any], at: int) -> list[Any]:
    """Of HALF rows. AVX2 shuffles fast only within a register's halves, so the loads fill those apart."""
    picks = ir.VectorType(ir.IntType(32), HALF)
    fours = [builder.load(_past(builder, row, at, 4), align=1) for row in rows]
    pairs = [builder.shuffle_vector(fours[n], fours[n + 4], picks(list(range(HALF)))) for n in range(4)]
    zipped = picks([0, 8, 1, 9, 4, 12, 5, 13]), picks([2, 10, 3, 11, 6, 14, 7, 15])
    for _ in range(2):
        pairs = [builder.shuffle_vector(pairs[n], pairs[n + 2], pick) for n in range(2) for pick in zipped]
    return pairs


@inlined
def whole(count: int, unit: int) -> int:
    return -(-count // unit) * unit


@inlined
def even_piece(count: int, most: int, unit: int) -> int:
    """The size that cuts `count` into the fewest pieces, with no sliver left over."""
    pieces = -(-count // most)
    return whole(-(-count // pieces), unit)
