"""Blocks of float32 that stay in AVX-512's 32 registers. LLVM splits them on other processors."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from shardwise.runtime.kernels.cpu.lanes import SINGLES, WIDTH, call_llvm, intrinsic, pointer_at, repeated

ROWS, COLUMNS = 6, 4 * WIDTH
"""A tile of sums takes 24 registers, and 10 loads a step. The 14 of a 12 x 32 tile would bound its speed."""

ROW_STRIDE = 13 * WIDTH
"""Between the rows of a left factor. An odd number of cache lines spreads them over the cache's sets."""

_STARTS = range(0, COLUMNS, WIDTH)
_TILE = types.UniTuple(SINGLES, ROWS * len(_STARTS))
_INDEX = ir.IntType(64)


def _past(builder: Any, pointer: Any, elements: int) -> Any:
    """The vector that starts so many floats later."""
    first = builder.bitcast(pointer, ir.FloatType().as_pointer())
    return builder.bitcast(builder.gep(first, [_INDEX(elements)]), pointer.type)


def _row_pointers(context: Any, builder: Any, kinds: Any, values: Any, count: int) -> list[Any]:
    """`values` are a matrix, a first row and a column."""
    matrix, first, at = values
    rows = (builder.add(first, first.type(row)) for row in range(count))
    return [pointer_at(context, builder, types.none(*kinds), (matrix, row, at)) for row in rows]


@intrinsic
def zero_tile(_: Any) -> Any:
    return _TILE(), lambda context, *_: context.get_value_type(_TILE)(None)


@intrinsic
def add_outer(_: Any, tile: Any, left: Any, right: Any, k: Any) -> Any:
    """tile + outer(left[:ROWS, k], right[k]), for dense matrices with rows of ROW_STRIDE and of COLUMNS."""

    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        sums, vector = cgutils.unpack_tuple(builder, values[0]), context.get_value_type(SINGLES)
        column = builder.gep(context.make_array(left)(context, builder, values[1]).data, [values[3]])
        data = context.make_array(right)(context, builder, values[2]).data
        row = builder.bitcast(
            builder.gep(data, [builder.mul(values[3], _INDEX(COLUMNS))]), vector.as_pointer()
        )
        parts = [builder.load(_past(builder, row, at), align=1) for at in _STARTS]
        for i in range(ROWS):
            factor = repeated(builder, builder.load(_past(builder, column, i * ROW_STRIDE)))
            for n, part in enumerate(parts, i * len(parts)):
                sums[n] = call_llvm(builder, "fmuladd", factor, part, sums[n])
        return context.make_tuple(builder, _TILE, sums)

    return _TILE(tile, left, right, types.intp), lower


@intrinsic
def store_tile(_: Any, out: Any, row: Any, at: Any, tile: Any, adds: Any) -> Any:
    """Write the tile at (row, at), or add it there. All of it must lie inside `out`."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        rows = _row_pointers(context, builder, signature.args[:3], values[:3], ROWS)
        places = [_past(builder, first, at) for first in rows for at in _STARTS]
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
