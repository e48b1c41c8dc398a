"""SIMD vectors for compiled loops, so that speed and summation order never hang on an auto-vectorizer.

A loop walks a dense 1-D array in steps of WIDTH: `store(out, at, load(row, at, 0) * 2 + 1)`. Operators and
comparisons work element by element, and a number beside a vector takes the vector's precision. LLVM maps a
vector onto whatever registers the processor has.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from llvmlite.binding import get_host_cpu_name
from numba import extending, types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

WIDTH = 16
_LINE_BYTES = 64

# Untyped: Numba's own annotation would have callers pass the typing context, which it supplies itself.
intrinsic: Any = extending.intrinsic

_INDEX = ir.IntType(32)
_WORDS = ir.VectorType(_INDEX, WIDTH)


class Vector(types.Type):
    def __init__(self, element: Any) -> None:
        self.element = element
        super().__init__(f"Vector({element})")


@register_model(Vector)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Vector) -> None:
        super().__init__(manager, kind, ir.VectorType(manager[kind.element].get_value_type(), WIDTH))


_SINGLES, _DOUBLES, _FLAGS = Vector(types.float32), Vector(types.float64), Vector(types.boolean)


def _repeated(builder: Any, value: Any) -> Any:
    first = builder.insert_element(ir.VectorType(value.type, WIDTH)(ir.Undefined), value, _INDEX(0))
    return builder.shuffle_vector(first, first, _WORDS(None))


def _as(context: Any, builder: Any, value: Any, given: Any, wanted: Vector) -> Any:
    if not isinstance(given, Vector):
        return _repeated(builder, context.cast(builder, value, given, wanted.element))
    if given == wanted:
        return value
    convert = builder.fpext if wanted == _DOUBLES else builder.fptrunc
    return convert(value, context.get_value_type(wanted))


def _widest(*kinds: Any) -> Vector:
    return _DOUBLES if _DOUBLES in kinds else _SINGLES


def _operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    return [_as(context, builder, v, kind, _widest(*kinds)) for v, kind in zip(values, kinds, strict=True)]


def _overload(function: Any, emit: Callable[..., Any], result: Vector | None = None) -> None:
    @type_callable(function)
    def typer(_: Any) -> Any:
        return lambda a, b: (result or _widest(a, b)) if Vector in (type(a), type(b)) else None

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_operands(context, builder, signature.args, values))

    for pair in ((Vector, Vector), (Vector, types.Number), (types.Number, Vector)):
        lower_builtin(function, *pair)(lower)


def _larger(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", b, a), b, a)


for _name, _emit in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _overload(getattr(operator, _name), getattr(ir.IRBuilder, _emit))
    _overload(getattr(operator, f"i{_name}"), getattr(ir.IRBuilder, _emit))
_overload(operator.lt, lambda builder, a, b: builder.fcmp_ordered("<", a, b), _FLAGS)
_overload(operator.gt, lambda builder, a, b: builder.fcmp_ordered(">", a, b), _FLAGS)


def _call_llvm(builder: Any, name: str, *values: Any) -> Any:
    kind = values[0].type
    suffix = f"v{WIDTH}f{32 if kind.element == ir.FloatType() else 64}"
    shape = ir.FunctionType(kind, [kind] * len(values))
    return builder.call(
        cgutils.get_or_insert_function(builder.module, shape, f"llvm.{name}.{suffix}"), values
    )


def _elementwise(emit: Callable[..., Any], *kinds: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return emit(builder, *_operands(context, builder, kinds, values))

    return _widest(*kinds)(*kinds), lower


@intrinsic
def singles(_: Any, value: Any) -> Any:
    """A number, or a vector, as a float32 vector."""
    return _SINGLES(value), lambda context, builder, _, values: _as(
        context, builder, values[0], value, _SINGLES
    )


@intrinsic
def doubles(_: Any, value: Any) -> Any:
    """A number, or a vector, as a float64 vector. Long sums start from `doubles(0)`."""
    return _DOUBLES(value), lambda context, builder, _, values: _as(
        context, builder, values[0], value, _DOUBLES
    )


@intrinsic
def positions(_: Any) -> Any:
    """0, 1, 2 and so on."""
    return _SINGLES(), lambda *_: ir.VectorType(ir.FloatType(), WIDTH)([float(i) for i in range(WIDTH)])


@intrinsic
def larger(_: Any, a: Any, b: Any) -> Any:
    """b where it is larger, else a; so a NaN in b is passed over."""
    return _elementwise(_larger, a, b)


@intrinsic
def magnitude(_: Any, x: Any) -> Any:
    return _elementwise(lambda builder, value: _call_llvm(builder, "fabs", value), x)


@intrinsic
def fma(_: Any, a: Any, b: Any, c: Any) -> Any:
    """a * b + c, rounded once."""
    return _elementwise(lambda builder, *values: _call_llvm(builder, "fma", *values), a, b, c)


@intrinsic
def low_bits_as_exponent(_: Any, x: Any) -> Any:
    def emit(builder: Any, value: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(value, _WORDS), _WORDS(23)), value.type)

    return _elementwise(emit, x)


@intrinsic
def where(_: Any, flags: Any, a: Any, b: Any) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        return builder.select(values[0], *_operands(context, builder, (a, b), values[1:]))

    return _widest(a, b)(flags, a, b), lower


def _folded(combine: Callable[..., Any], x: Vector) -> Any:
    def lower(context: Any, builder: Any, _: Any, values: Any) -> Any:
        (value,) = values
        while (half := value.type.count // 2) > 0:
            picks = [ir.VectorType(_INDEX, half)(list(range(at, at + half))) for at in (0, half)]
            value = combine(builder, *(builder.shuffle_vector(value, value, pick) for pick in picks))
        return builder.extract_element(value, _INDEX(0))

    return x.element(x), lower


@intrinsic
def sum_of(_: Any, x: Any) -> Any:
    return _folded(ir.IRBuilder.fadd, x)


@intrinsic
def largest_of(_: Any, x: Any) -> Any:
    return _folded(_larger, x)


def _decoded(builder: Any, stored: Any, dtype: Any) -> Any:
    floats = ir.VectorType(ir.FloatType(), WIDTH)
    if dtype == types.uint16:
        return builder.bitcast(builder.shl(builder.zext(stored, _WORDS), _WORDS(16)), floats)
    return builder.uitofp(stored, floats) if dtype == types.boolean else stored


def _as_bfloat16(builder: Any, value: Any) -> Any:
    """Rounded to nearest, ties to even."""
    bits = builder.bitcast(value, _WORDS)
    odd = builder.and_(builder.lshr(bits, _WORDS(16)), _WORDS(1))
    rounded = builder.add(builder.add(bits, odd), _WORDS(0x7FFF))
    is_nan = builder.fcmp_unordered("uno", value, value)
    bits = builder.select(is_nan, builder.or_(bits, _WORDS(0x400000)), rounded)
    return builder.trunc(builder.lshr(bits, _WORDS(16)), ir.VectorType(ir.IntType(16), WIDTH))


class _Window:
    """WIDTH elements of an array. Those at its ragged end go by way of a spare vector on the stack."""

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, values[0])
        at = context.cast(builder, values[1], signature.args[1], types.intp)
        self.first = builder.gep(array.data, [at])
        self.left = builder.sub(array.nitems, at)
        self.is_full = builder.icmp_signed(">=", self.left, self.left.type(WIDTH))
        self.vector = ir.VectorType(self.first.type.pointee, WIDTH)
        self.pointer = builder.bitcast(self.first, self.vector.as_pointer())
        self.spare = cgutils.alloca_once(builder, self.vector)
        self.itemsize = context.get_abi_sizeof(self.vector.element)


def _is_dense_row(array: Any) -> bool:
    return isinstance(array, types.Array) and (array.ndim, array.layout) == (1, "C")


def _vector_of(array: Any) -> Vector:
    return _DOUBLES if array.dtype == types.float64 else _SINGLES


@intrinsic
def load(_: Any, array: Any, at: Any, fill: Any) -> Any:
    """The elements from `at` on, and `fill` past the end. uint16 is read as bfloat16, and bool as 0 or 1."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        window, kind = _Window(context, builder, signature, values), signature.return_type
        result = cgutils.alloca_once(builder, context.get_value_type(kind))
        with builder.if_else(window.is_full, likely=True) as (full, ragged):
            with full:
                builder.store(_decoded(builder, builder.load(window.pointer, align=1), array.dtype), result)
            with ragged:
                builder.store(window.vector(None), window.spare)
                cgutils.raw_memcpy(builder, window.spare, window.first, window.left, window.itemsize)
                left = _repeated(builder, builder.trunc(window.left, _INDEX))
                inside = builder.icmp_signed("<", _WORDS(list(range(WIDTH))), left)
                found = _decoded(builder, builder.load(window.spare), array.dtype)
                builder.store(
                    builder.select(inside, found, _as(context, builder, values[2], fill, kind)), result
                )
        return builder.load(result)

    return (_vector_of(array)(array, at, fill), lower) if _is_dense_row(array) else None


@intrinsic
def store(_: Any, array: Any, at: Any, value: Any) -> Any:
    """Write the elements from `at` on, and none past the end."""

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        window = _Window(context, builder, signature, values)
        stored = _as(context, builder, values[2], value, _vector_of(array))
        if array.dtype == types.uint16:
            stored = _as_bfloat16(builder, stored)
        with builder.if_else(window.is_full, likely=True) as (full, ragged):
            with full:
                builder.store(stored, window.pointer, align=1)
            with ragged:
                builder.store(stored, window.spare)
                cgutils.raw_memcpy(builder, window.first, window.spare, window.left, window.itemsize)
        return context.get_dummy_value()

    return (types.none(array, at, value), lower) if _is_dense_row(array) else None


def _pointer_at(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    kind = signature.args[0]
    indices = [context.cast(builder, values[n], signature.args[n], types.intp) for n in (1, 2)[-kind.ndim :]]
    first = cgutils.get_item_pointer(
        context, builder, kind, context.make_array(kind)(context, builder, values[0]), indices
    )
    return builder.bitcast(first, context.get_value_type(_vector_of(kind)).as_pointer())


@intrinsic
def load_full(_: Any, matrix: Any, row: Any, at: Any) -> Any:
    """From a float32 or float64 matrix whose rows are dense and, by the caller's word, long enough.

    A 1-D array counts as row 0. In a loop with little arithmetic, the checks of `load` would show.
    """

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.load(_pointer_at(context, builder, signature, values), align=1)

    return _vector_of(matrix)(matrix, row, at), lower


@intrinsic
def store_full(_: Any, matrix: Any, row: Any, at: Any, value: Any) -> Any:
    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        builder.store(values[3], _pointer_at(context, builder, signature, values), align=1)
        return context.get_dummy_value()

    return types.none(matrix, row, at, _vector_of(matrix)), lower


def _prefetcher(ahead_bytes: int, locality: int = 3) -> Any:
    @intrinsic
    def prefetch(_: Any, array: Any, at: Any) -> Any:
        def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            data = context.make_array(array)(context, builder, values[0]).data
            place = builder.gep(data, [context.cast(builder, values[1], at, types.intp)])
            first = builder.bitcast(place, cgutils.voidptr_t)
            shape = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, _INDEX, _INDEX, _INDEX])
            function = cgutils.get_or_insert_function(builder.module, shape, "llvm.prefetch.p0")
            for_reading, as_data = _INDEX(0), _INDEX(1)
            for offset in range(0, WIDTH * context.get_abi_sizeof(data.type.pointee), _LINE_BYTES):
                line = builder.gep(first, [_INDEX(ahead_bytes + offset)])
                builder.call(function, [line, for_reading, _INDEX(locality), as_data])
            return context.get_dummy_value()

        return types.none(array, at), lower

    return prefetch


prefetch = _prefetcher(0)
"""Start bringing the WIDTH elements from `at` on into the cache. Past the array's end, that is harmless."""


read_ahead_once = (
    _prefetcher(512, locality=0) if get_host_cpu_name().startswith("znver") else _prefetcher(1024)
)
"""Ask for what a loop at `at` will soon load, and only once. The hardware's own guess stops at a page's end.

AMD's Zen can keep such data from pushing all else out of the caches; on a Xeon, that halves the bandwidth.
"""
