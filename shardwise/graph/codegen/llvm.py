"""A loop as LLVM's text, in explicit vectors. LLVM maps them onto whatever registers the processor has.

The function takes a row of 64-bit words and the call's words. The row has each variable's length, and then
for each access its array, offset and strides. The call's words are its arrays' addresses and its numbers.
"""

from __future__ import annotations

import struct
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from shardwise.graph.codegen.arithmetic import BOOL, LIBRARY
from shardwise.graph.codegen.loops import Loop
from shardwise.graph.codegen.native import vector_function
from shardwise.graph.codegen.printer import INDEX, Fixed, Printer, Register, Scope

_FLOAT = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT |= {"lt": "fcmp olt", "le": "fcmp ole", "eq": "fcmp oeq", "ne": "fcmp une"}
_SIGNED = {"div": "sdiv", "rem": "srem", "shr": "ashr", "lt": "icmp slt", "le": "icmp sle"}
_UNSIGNED = {"div": "udiv", "rem": "urem", "shr": "lshr", "lt": "icmp ult", "le": "icmp ule"}
_INTRINSICS = {
    "abs": "fabs",
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fma")},
}
_HIGHEST_POWER = 4
# NumPy's C interface fixes where an array keeps the address of its data: right after the object's header.
_DATA = object.__basicsize__


def _element(dtype: np.dtype, in_memory: bool = False) -> str:
    if dtype.kind == "f":
        return "float" if dtype.itemsize == 4 else "double"
    return "i1" if dtype == BOOL and not in_memory else f"i{8 * dtype.itemsize}"


class _Llvm(Printer):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.width, self.itemsize = loop.width, 0
        self.declarations: set[str] = set()
        self.cells: list[str] = []
        self.numbers: set[str] = set()
        words = (self._word("%row", at) for at in range(10**6))
        self.lengths = [next(words) for _ in range(loop.variables)]
        self.accesses = []
        for follows in loop.follows:
            array = self._new(
                f"load ptr, ptr {self._new(f'getelementptr i64, ptr %call, i64 {next(words)}')}"
            )
            data = self._new(f"load ptr, ptr {self._past(array, _DATA)}")
            self.accesses.append((self._past(data, next(words)), {v: next(words) for v in follows}))

    def _new(self, instruction: str) -> str:
        name = f"%{self.fresh()}"
        self.emit(f"{name} = {instruction}")
        return name

    def _word(self, words: str, at: int, kind: str = "i64") -> str:
        return self._new(f"load {kind}, ptr {self._past(words, 8 * at)}")

    def _past(self, pointer: str, offset: Any) -> str:
        return self._new(f"getelementptr i8, ptr {pointer}, i64 {offset}")

    def _type(self, dtype: np.dtype, in_memory: bool = False) -> str:
        return f"<{self.width} x {_element(dtype, in_memory)}>"

    def _typed(self, value: Register) -> str:
        return f"{self._type(value.dtype)} {value.name}"

    def _call(self, result: str, function: str, *arguments: str) -> str:
        kinds = ", ".join(argument.rpartition(" ")[0] for argument in arguments)
        self.declarations.add(f"declare {result} @{function}({kinds}) nounwind")
        text = f"call {result} @{function}({', '.join(arguments)})"
        if result != "void":
            return self._new(text)
        self.emit(text)
        return ""

    def _shuffled(self, kind: str, a: str, b: str, picks: Any) -> str:
        order = ", ".join(f"i32 {pick}" for pick in picks)
        return self._new(f"shufflevector {kind} {a}, {kind} {b}, <{len(picks)} x i32> <{order}>")

    def _repeated(self, element: str, scalar: str) -> str:
        kind = f"<{self.width} x {element}>"
        first = self._new(f"insertelement {kind} poison, {element} {scalar}, i32 0")
        return self._shuffled(kind, first, "poison", [0] * self.width)

    def apply(self, name: str, dtype: np.dtype, *arguments: Register) -> Register:
        first, kind = arguments[0], self._type(dtype)
        if name == "select":
            made = self._new(f"select {', '.join(map(self._typed, arguments))}")
        elif name == "cast":
            made = self._cast(first, dtype)
        elif name == "neg":
            made = self._new(f"fneg {self._typed(first)}")
        elif name in _INTRINSICS:
            function = f"llvm.{_INTRINSICS[name]}.v{self.width}f{8 * dtype.itemsize}"
            made = self._call(kind, function, *map(self._typed, arguments))
        elif name == "pow" and arguments[1].name in self.numbers:
            made = self._power(*arguments)
        elif name == "rem" and dtype.kind == "f":
            made = self._remainder(*arguments)
        elif name in LIBRARY.values():
            made = self._from_library(name, dtype, arguments)
        else:
            table = _FLOAT if first.dtype.kind == "f" else _SIGNED if first.dtype.kind == "i" else _UNSIGNED
            instruction = table.get(name, f"icmp {name}" if name in ("eq", "ne") else name)
            made = self._new(f"{instruction} {self._typed(first)}, {arguments[1].name}")
        return Register(made, dtype)

    def _cast(self, value: Register, dtype: np.dtype) -> str:
        old, grows = value.dtype, value.dtype == BOOL or value.dtype.itemsize < dtype.itemsize
        if _element(old) == _element(dtype):
            return value.name
        if old.kind == "f":
            instruction = "fptosi" if dtype.kind != "f" else "fpext" if grows else "fptrunc"
        elif dtype.kind == "f":
            instruction = "sitofp" if old.kind == "i" else "uitofp"
        else:
            instruction = "trunc" if not grows else "sext" if old.kind == "i" else "zext"
        return self._new(f"{instruction} {self._typed(value)} to {self._type(dtype)}")

    def _from_library(self, name: str, dtype: np.dtype, arguments: tuple[Register, ...]) -> str:
        symbol, width = vector_function(name, dtype, self.width)
        whole, part = self._type(dtype), f"<{width} x {_element(dtype)}>"
        pieces = []
        for start in range(0, self.width, width):
            cut = [self._shuffled(whole, x.name, "poison", range(start, start + width)) for x in arguments]
            pieces.append(self._call(part, symbol, *(f"{part} {piece}" for piece in cut)))
        while len(pieces) > 1:
            pairs = zip(pieces[::2], pieces[1::2], strict=True)
            pieces = [self._shuffled(part, a, b, range(2 * width)) for a, b in pairs]
            width *= 2
            part = f"<{width} x {_element(dtype)}>"
        return pieces[0]

    def _in_dtype(self, dtype: np.dtype, name: str, *arguments: Register | float) -> Register:
        given = [a if isinstance(a, Register) else self.constant(a, dtype) for a in arguments]
        return self.apply(name, BOOL if name in ("lt", "le", "eq", "ne", "and") else dtype, *given)

    def _change_if(self, cell: Register, condition: str, change: Callable[[Register], Register]) -> None:
        lines, label = self.inside(Scope(), lambda: self.write(cell, change(self.read(cell)))), self.fresh()
        self._branch(condition, label, lines)
        self.emit(f"br label %{label}.end", f"{label}.end:")

    def _remainder(self, x: Register, y: Register) -> str:
        """C's fmod. One fused product gives it exactly while the quotient is exact; else the library does."""
        do = partial(self._in_dtype, x.dtype)
        a, b = do("abs", x), do("abs", y)
        quotient = do("trunc", do("div", a, b))
        rest = do("fma", do("neg", quotient), b, a)
        # The division may have rounded up to a whole number.
        result = self.cell(do("copysign", do("select", do("lt", rest, 0), do("add", rest, b), rest), x))
        is_exact = do("and", do("lt", quotient, 2.0 ** np.finfo(x.dtype).nmant), do("lt", b, np.inf))
        all_exact = self._call("i1", f"llvm.vector.reduce.and.v{self.width}i1", self._typed(is_exact))
        self._change_if(
            result,
            self._new(f"xor i1 {all_exact}, 1"),
            lambda _: Register(self._new(f"frem {self._typed(x)}, {y.name}"), x.dtype),
        )
        return self.read(result).name

    def _power(self, x: Register, y: Register) -> str:
        """By products and a root if the exponent is a small multiple of a half, which is far faster."""
        do = partial(self._in_dtype, x.dtype)

        def only_if(condition: Register, change: Callable[[Register], Register]) -> None:
            self._change_if(result, self._new(f"extractelement {self._typed(condition)}, i32 0"), change)

        def by_products(_: Register) -> Register:
            has_half = do("ne", size, do("floor", size))
            # With a half in the exponent, -0 counts as 0, and -inf as inf.
            base = do("select", has_half, do("abs", x), x)
            only_if(has_half, lambda _: do("sqrt", do("select", do("eq", x, -np.inf), base, do("add", x, 0))))
            for count in range(1, _HIGHEST_POWER + 1):
                only_if(do("le", count, size), lambda product: do("mul", product, base))
            only_if(do("lt", y, 0), lambda product: do("div", 1, product))
            return self.read(result)

        result, size = self.cell(self.constant(1, x.dtype)), do("abs", y)
        halves = do("add", size, size)
        is_small = do("and", do("eq", halves, do("floor", halves)), do("le", size, _HIGHEST_POWER))
        only_if(is_small, by_products)
        is_other = self.apply("xor", BOOL, is_small, self.constant(True, BOOL))
        only_if(is_other, lambda _: Register(self._from_library("pow", x.dtype, (x, y)), x.dtype))
        return self.read(result).name

    def constant(self, value: Any, dtype: np.dtype) -> Register:
        text = f"0x{struct.pack('>d', value).hex()}" if dtype.kind == "f" else str(int(value))
        return Register(self._repeated(_element(dtype), text), dtype)

    def number(self, place: int, dtype: np.dtype) -> Register:
        given = np.dtype(np.float64) if dtype.kind == "f" else INDEX
        word = Register(self._repeated(_element(given), self._word("%call", place, _element(given))), given)
        self.numbers.add(name := self._cast(word, dtype))
        return Register(name, dtype)

    def _address(self, access: int, fixed: Fixed) -> tuple[str, Scope | None]:
        """Of the first element, and the vector loop that the access follows."""
        (pointer, strides), along = self.accesses[access], None
        steps = [(variable, str(fixed[variable])) for variable in strides if variable in self.unrolled]
        for scope in self.scopes:
            steps += [
                (variable, counter) for variable, counter in scope.counters.items() if variable in strides
            ]
            along = scope if scope.vector in strides else along
        for variable, counter in steps:
            pointer = self._past(pointer, self._new(f"mul i64 {counter}, {self._stride(access, variable)}"))
        return pointer, along

    def _stride(self, access: int, variable: Any) -> Any:
        return self.itemsize if variable == self.loop.dense[access] else self.accesses[access][1][variable]

    def _places(self, access: int, pointer: str, along: Scope) -> list[str]:
        """Of each element of a vector that is not dense. Those past the end are the last one again."""
        places = []
        for at in range(self.width):
            step = str(at)
            if along.left is not None:
                last = self._new(f"sub i64 {along.left}, 1")
                step = self._call("i64", "llvm.smin.i64", f"i64 {at}", f"i64 {last}")
            places.append(
                self._past(pointer, self._new(f"mul i64 {step}, {self._stride(access, along.vector)}"))
            )
        return places

    def _counting(self, start: str) -> Register:
        steps = ", ".join(f"i64 {at}" for at in range(self.width))
        return Register(
            self._new(f"add {self._type(INDEX)} {self._repeated('i64', start)}, <{steps}>"), INDEX
        )

    def _mask(self, along: Scope) -> Register:
        assert along.left is not None
        return self.apply("lt", BOOL, self._counting("0"), Register(self._repeated("i64", along.left), INDEX))

    def _masked(self, action: str, dtype: np.dtype) -> str:
        return f"llvm.masked.{action}.v{self.width}{'f' if dtype.kind == 'f' else 'i'}{8 * dtype.itemsize}.p0"

    def load(self, access: int, dtype: np.dtype, fixed: Fixed) -> Register:
        element, kind, self.itemsize = _element(dtype, True), self._type(dtype, True), dtype.itemsize
        pointer, along = self._address(access, fixed)
        if along is None:
            made = self._repeated(element, self._new(f"load {element}, ptr {pointer}, align 1"))
        elif along.vector != self.loop.dense[access]:
            # Most processors do this faster than their own gather.
            made = "poison"
            for at, place in enumerate(self._places(access, pointer, along)):
                scalar = self._new(f"load {element}, ptr {place}, align 1")
                made = self._new(f"insertelement {kind} {made}, {element} {scalar}, i32 {at}")
        elif along.left is None:
            made = self._new(f"load {kind}, ptr {pointer}, align 1")
        else:
            # Ones keep the library's functions off their slow paths.
            ones = self._repeated(element, "1.0" if dtype.kind == "f" else "1")
            mask = self._typed(self._mask(along))
            made = self._call(
                kind, self._masked("load", dtype), f"ptr {pointer}", "i32 1", mask, f"{kind} {ones}"
            )
        return Register(
            self._new(f"icmp ne {kind} {made}, zeroinitializer") if dtype == BOOL else made, dtype
        )

    def store(self, access: int, value: Register, fixed: Fixed) -> None:
        dtype = value.dtype
        element, kind, self.itemsize = _element(dtype, True), self._type(dtype, True), dtype.itemsize
        pointer, along = self._address(access, fixed)
        stored = f"{kind} {self._cast(value, np.dtype(np.uint8)) if dtype == BOOL else value.name}"
        if along is None or along.vector != self.loop.dense[access]:
            places = [pointer] if along is None else self._places(access, pointer, along)
            # Backwards, so that the last real element outlasts those past the end.
            for at, place in reversed(list(enumerate(places))):
                scalar = self._new(f"extractelement {stored}, i32 {at}")
                self.emit(f"store {element} {scalar}, ptr {place}, align 1")
        elif along.left is None:
            self.emit(f"store {stored}, ptr {pointer}, align 1")
        else:
            mask = self._typed(self._mask(along))
            self._call("void", self._masked("store", dtype), stored, f"ptr {pointer}", "i32 1", mask)

    def position(self, variable: int) -> Register:
        scope = next(scope for scope in self.scopes if variable in scope.counters)
        counter = scope.counters[variable]
        return (
            self._counting(counter)
            if scope.vector == variable
            else Register(self._repeated("i64", counter), INDEX)
        )

    def cell(self, first: Register) -> Register:
        cell = Register(f"%{self.fresh()}", first.dtype)
        self.cells.append(f"{cell.name} = alloca {self._type(first.dtype)}")
        self.write(cell, first)
        return cell

    def read(self, cell: Register) -> Register:
        return Register(self._new(f"load {self._type(cell.dtype)}, ptr {cell.name}"), cell.dtype)

    def write(self, cell: Register, value: Register) -> None:
        self.emit(f"store {self._typed(value)}, ptr {cell.name}")

    def present(self, value: Register, filler: Register, variable: int | None) -> Register:
        tail = next((scope for scope in self.scopes if scope.left and scope.vector == variable), None)
        return value if tail is None else self.apply("select", value.dtype, self._mask(tail), value, filler)

    def across(self, values: list[Register], combine: Callable[..., list[Register]]) -> list[Register]:
        distance = self.width // 2
        while distance:
            picks = [at ^ distance for at in range(self.width)]
            others = [
                x._replace(name=self._shuffled(self._type(x.dtype), x.name, "poison", picks)) for x in values
            ]
            values, distance = combine(values, others), distance // 2
        return values

    def repeat(self, variable: int, body: Callable[[], None], is_vector: bool) -> None:
        length, step = self.lengths[variable], self.width if is_vector else 1
        stop = self._new(f"and i64 {length}, {-step}")
        at, vector = self.fresh(), variable if is_vector else None
        lines = self.inside(Scope({variable: f"%{at}"}, vector), body)
        self.emit(f"br label %{at}.start", f"{at}.start:", f"br label %{at}.test", f"{at}.test:")
        self.emit(f"%{at} = phi i64 [0, %{at}.start], [%{at}.next, %{at}.again]")
        self._branch(self._new(f"icmp slt i64 %{at}, {stop}"), f"{at}.turn", lines)
        self.emit(f"br label %{at}.again", f"{at}.again:", f"%{at}.next = add nsw i64 %{at}, {step}")
        self.emit(f"br label %{at}.test", f"{at}.turn.end:")
        if is_vector:
            left = self._new(f"sub i64 {length}, {stop}")
            lines = self.inside(Scope({variable: stop}, vector, left), body)
            self._branch(self._new(f"icmp sgt i64 {left}, 0"), f"{at}.tail", lines)
            self.emit(f"br label %{at}.tail.end", f"{at}.tail.end:")

    def _branch(self, condition: str, label: str, lines: list[str]) -> None:
        self.emit(f"br i1 {condition}, label %{label}, label %{label}.end", f"{label}:", *lines)

    def nest(self, depth: int) -> None:
        loop = self.loop

        def last_followed(access: int) -> int:
            return max((at + 1 for at, v in enumerate(loop.order) if v in loop.follows[access]), default=0)

        def rest() -> None:
            if depth == len(loop.order):
                return self.point()
            self.repeat(loop.order[depth], lambda: self.nest(depth + 1), loop.order[depth] == loop.vector)

        self.accumulating([o for o in loop.outputs if o.reduction and last_followed(o.access) == depth], rest)


def printed(loop: Loop) -> str:
    """It defines the function @loop."""
    printer = _Llvm(loop)
    printer.nest(0)
    head = "define void @loop(ptr noalias %row, ptr noalias %call) nounwind {"
    return "\n".join(
        [*sorted(printer.declarations), head, *printer.cells, *printer.scopes[0].lines, "ret void", "}"]
    )
