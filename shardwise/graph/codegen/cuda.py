"""A loop as CUDA. A thread takes a point of the frame or, where that is reduced, a share of the reduction.

Each share has a total of its own, and they are added up afterwards, so the order of sums is fixed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from shardwise.backend.devices import module_for
from shardwise.graph.codegen.arithmetic import BOOL
from shardwise.graph.codegen.loops import Arranged, Loop
from shardwise.graph.codegen.printer import INDEX, Fixed, Printer, Register, Scope

_THREADS, _MOST_BLOCKS = 256, 2**16
_BUSY_THREADS = 2**16
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_OPERATORS |= {"shl": "<<", "shr": ">>", "lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_INTEGERS = {1: "char", 2: "short", 4: "int", 8: "long long"}
_HEAD = """
template <class To, class From> __device__ inline To from_bits(From bits) {
    To value;
    memcpy(&value, &bits, sizeof value);
    return value;
}
"""


def shares(kept: int, reduced: int) -> int:
    """Among how many threads each total is split."""
    return max(1, min(_BUSY_THREADS // max(kept, 1), reduced // 16))


def _type(dtype: np.dtype) -> str:
    if dtype.kind in "bf":
        return {1: "bool", 4: "float", 8: "double"}[dtype.itemsize]
    return f"{'signed' if dtype.kind == 'i' else 'unsigned'} {_INTEGERS[dtype.itemsize]}"


def _reduced_variables(loop: Loop) -> list[int]:
    followed = next((loop.follows[output.access] for output in loop.outputs if output.reduction), loop.order)
    return [variable for variable in loop.order if variable not in followed]


class _Cuda(Printer):
    def __init__(self, loop: Loop) -> None:
        super().__init__(loop)
        self.pointers: dict[int, np.dtype] = {}
        self.numbers: dict[int, np.dtype] = {}

    def _new(self, dtype: np.dtype, text: str) -> Register:
        made = Register(self.fresh(), dtype)
        self.emit(f"{_type(dtype)} {made.name} = ({_type(dtype)})({text});")
        return made

    def apply(self, name: str, dtype: np.dtype, *arguments: Register) -> Register:
        texts = [argument.name for argument in arguments]
        if name in ("add", "sub", "mul", "shl") and dtype.kind != "f":
            # Only unsigned integers may wrap around in C.
            texts = [f"(unsigned {'long long' if dtype.itemsize == 8 else 'int'}){text}" for text in texts]
        if name == "rem" and dtype.kind == "f":
            name = "fmod"
        if name in _OPERATORS:
            return self._new(dtype, f" {_OPERATORS[name]} ".join(texts))
        function = f"{'fabs' if name == 'abs' else name}{'f' * (dtype.itemsize == 4)}({', '.join(texts)})"
        return self._new(
            dtype, {"select": "{} ? {} : {}", "cast": "{}", "neg": "-{}"}.get(name, function).format(*texts)
        )

    def constant(self, value: Any, dtype: np.dtype) -> Register:
        bits = np.dtype(f"u{dtype.itemsize}")
        literal = f"({_type(bits)}){np.array(value, dtype).view(bits)}ull"
        return self._new(dtype, literal if dtype == BOOL else f"from_bits<{_type(dtype)}>({literal})")

    def number(self, place: int, dtype: np.dtype) -> Register:
        self.numbers[place] = np.dtype(np.float64) if dtype.kind == "f" else INDEX
        return self._new(dtype, f"number{place}")

    def _element(self, access: int, dtype: np.dtype, fixed: Fixed) -> str:
        self.pointers[access] = dtype
        steps = [f" + at{variable} * stride{access}_{variable}" for variable in self.loop.follows[access]]
        if any(output.reduction and output.access == access for output in self.loop.outputs):
            steps.append(" + share * share_stride")
        return f"data{access}[offset{access}{''.join(steps)}]"

    def load(self, access: int, dtype: np.dtype, fixed: Fixed) -> Register:
        return self._new(dtype, self._element(access, dtype, fixed))

    def store(self, access: int, value: Register, fixed: Fixed) -> None:
        self.emit(f"{self._element(access, value.dtype, fixed)} = {value.name};")

    def position(self, variable: int) -> Register:
        return self._new(INDEX, f"at{variable}")

    def cell(self, first: Register) -> Register:
        return self._new(first.dtype, first.name)

    def read(self, cell: Register) -> Register:
        return self._new(cell.dtype, cell.name)

    def write(self, cell: Register, value: Register) -> None:
        self.emit(f"{cell.name} = {value.name};")

    def repeat(self, variable: int, body: Callable[[], None], is_vector: bool) -> None:
        at = f"at{variable}"
        lines = self.inside(Scope({variable: at}), body)
        self.emit(f"for (long long {at} = 0; {at} < length{variable}; {at}++) {{", *lines, "}")

    def over(self, variables: Sequence[int], head: str, flat: str, body: Callable[[], None]) -> None:
        """One loop for several variables, which `flat` counts in C order."""
        lines = self.inside(Scope({variable: f"at{variable}" for variable in variables}), body)
        rest = self.fresh()
        self.emit(head, f"long long {rest} = {flat};")
        for variable in reversed(variables[1:]):
            self.emit(
                f"const long long at{variable} = {rest} % length{variable}; {rest} /= length{variable};"
            )
        self.emit(*(f"const long long at{variable} = {rest};" for variable in variables[:1]), *lines, "}")


@cache
def printed(loop: Loop) -> tuple[str, dict[int, np.dtype], dict[int, np.dtype]]:
    """The source of the kernel `fused`, the dtype of each access, and that of each number by its place."""
    printer, reduced = _Cuda(loop), _reduced_variables(loop)
    kept = [variable for variable in loop.order if variable not in reduced]
    # Neighbouring threads read neighbouring elements.
    share, point = (
        ("t % shares", "t / shares") if reduced[-1:] == list(loop.order[-1:]) else ("t / kept", "t % kept")
    )
    first, stride = "(long long)blockIdx.x * blockDim.x + threadIdx.x", "(long long)gridDim.x * blockDim.x"
    threads = (
        f"for (long long t = {first}; t < kept * shares; t += {stride}) {{ const long long share = {share};"
    )
    turns = "for (long long r = share; r < reduced; r += shares) {"
    reducing = [output for output in loop.outputs if output.reduction]
    work = partial(printer.over, reduced, turns, "r", printer.point)
    printer.over(kept, threads, point, partial(printer.accumulating, reducing, work))

    sizes = ["kept", "reduced", "shares", "share_stride", *(f"length{v}" for v in range(loop.variables))]
    for access, follows in enumerate(loop.follows):
        sizes += [f"offset{access}", *(f"stride{access}_{variable}" for variable in follows)]
    parameters = [
        *(f"{_type(dtype)}* data{access}" for access, dtype in printer.pointers.items()),
        *(f"{_type(dtype)} number{place}" for place, dtype in printer.numbers.items()),
        *(f"long long {size}" for size in sizes),
    ]
    lines = [_HEAD, f"__global__ void fused({', '.join(parameters)}) {{", *printer.scopes[0].lines, "}"]
    return "\n".join(lines), printer.pointers, printer.numbers


@cache
def _kernel(source: str) -> Any:
    # NumPy rounds a product before it adds it.
    options = ("--std=c++17", "--fmad=false")
    module = module_for("cuda").RawModule(code=source, options=options, name_expressions=["fused"])
    return module.get_function("fused")


def launcher(regions: Sequence[Arranged], count: int, share_stride: int) -> Callable[[list[Any]], None]:
    """It takes the call's arrays and numbers. A total has `count` shares, that many elements apart."""
    launches = []
    for loop, lengths, accesses, _ in regions:
        source, pointers, numbers = printed(loop)
        reduced = math.prod(lengths[variable] for variable in _reduced_variables(loop))
        kept = math.prod(lengths[variable] for variable in loop.order) // reduced
        sizes = [kept, reduced, min(count, reduced), share_stride, *lengths]
        for access in accesses:
            sizes += [size // access.itemsize for size in (access.offset, *access.strides.values())]
        blocks = min(-(-kept * sizes[2] // _THREADS), _MOST_BLOCKS)
        arrays = [(accesses[access].array, dtype) for access, dtype in pointers.items()]
        launches.append((_kernel(source), blocks, arrays, numbers, tuple(map(np.int64, sizes))))

    def launch(words: list[Any]) -> None:
        for kernel, blocks, arrays, numbers, sizes in launches:
            data = [words[at] if words[at].dtype == dtype else words[at].view(dtype) for at, dtype in arrays]
            scalars = [np.array(words[at]).astype(dtype)[()] for at, dtype in numbers.items()]
            kernel((blocks,), (_THREADS,), (*data, *scalars, *sizes))

    return launch
