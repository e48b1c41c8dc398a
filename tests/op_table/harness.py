"""The op table: every op, in every layout, against NumPy.

A file `rows_FAMILY.py` in this directory is found by its name and holds a list `ROWS`:

    from tests.op_table.harness import Row, integers, real

    ROWS = [
        Row("sum along an axis", lambda x: x.sum(axis=0), real(5, 3)),
        Row("embedding", sw.embedding, integers(4, high=5), real(5, 3), reference=lambda ids, w: w[ids]),
    ]

Each array after the function is distributed; anything else goes inside the function. The function returns a
tensor, a tuple of tensors and Nones, or plain values. To write in place, it copies its argument first. One
that creates a tensor can take `x.mesh`, `x.dist_attr` and `x.device` from an argument.

For each mesh, every argument takes every layout at least once, partial ones included, beside a seeded choice
of layouts for the others. Lengths such as 5 and 3 make shards uneven and, on four ranks, empty. The checks:
NumPy's value, shape and dtype; replicas equal bit for bit; arguments unchanged; and the gradient of every
float64 argument against central differences of the reference.

    pytest tests/op_table -k reductions                 one family, on two cases a mesh
    pytest tests/op_table -m slow                       every layout
    pytest tests/op_table -m slow --zero-thresholds     the same on the paths that large blocks take
    OP_TABLE=full pytest tests/op_table -m slow         every combination of layouts, or a sample of 400
"""

import functools
import importlib
import itertools
import math
import os
import random
import warnings
import zlib
from pathlib import Path

import numpy as np

import shardwise as sw
from tests.support import all_layouts, distribute

FULL = os.environ.get("OP_TABLE") == "full"
# Four arguments of four axes have about a million combinations on a 2-D mesh.
FULL_CASES = 400
STEP = 2.0**-17
_MESSAGE_BYTES = 4096


class Row:
    """reference: the same on plain arrays, where `function` does not run on them.
    gradient: False, or the positions of the arguments to differentiate by; by default all float64 ones.
    tolerance: relative and absolute; by default it follows the dtype.
    partial: False leaves partial layouts out, for values such as infinities that terms cannot add up to.
    layouts: at most this many cases for each mesh, for a row whose ops another row covers in full.
    """

    def __init__(
        self,
        name,
        function,
        *arguments,
        reference=None,
        gradient=True,
        tolerance=None,
        partial=True,
        layouts=None,
    ):
        self.name, self.function, self.reference = name, function, reference or function
        self.arguments = [np.asarray(argument) for argument in arguments]
        self.tolerance, self.partial, self.layouts = tolerance, partial, layouts
        floats = [index for index, argument in enumerate(self.arguments) if argument.dtype == np.float64]
        self.differentiated = floats if gradient is True else list(gradient or ())

    def evaluate(self, arguments):
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            return _as_list(self.reference(*(argument.copy() for argument in arguments)))

    @functools.cached_property
    def expected(self):
        return self.evaluate(self.arguments)

    @functools.cached_property
    def weights(self):
        """The gradient is that of sum(real(output * weight)), over the outputs that have a weight."""
        return {
            index: (complexes if np.iscomplexobj(value) else real)(*np.shape(value), seed=90 + index)
            for index, value in enumerate(self.expected)
            if self.differentiated and value is not None and np.asarray(value).dtype.kind in "fc"
        }

    @functools.cached_property
    def gradients(self):
        def total(position, element, step):
            arguments = [argument.copy() for argument in self.arguments]
            arguments[position][element] += step
            outputs = self.evaluate(arguments)
            return sum(np.sum(outputs[index] * weight).real for index, weight in self.weights.items())

        found = {position: np.zeros(self.arguments[position].shape) for position in self.differentiated}
        for position, gradient in found.items():
            for element in np.ndindex(gradient.shape):
                gradient[element] = (total(position, element, STEP) - total(position, element, -STEP)) / (
                    2 * STEP
                )
        return found


def real(*shape, low=-2.0, high=2.0, dtype=np.float64, seed=0):
    """Distinct values, short in binary so that the terms of a partial add up to them exactly."""
    size = int(np.prod(shape))
    rng = np.random.default_rng([seed, *shape])
    places = (rng.permutation(size) + rng.uniform(0.2, 0.8, size)) / max(size, 1)
    odd = np.floor((low + (high - low) * places) * 2**13) * 2 + 1
    return (odd / 2**14).reshape(shape).astype(dtype)


def positive(*shape, **options):
    return real(*shape, low=0.5, high=2.5, **options)


def complexes(*shape, dtype=np.complex128, seed=0):
    return np.asarray(real(*shape, seed=seed) + 1j * real(*shape, seed=seed + 50), dtype)


def integers(*shape, low=0, high=10, dtype=np.int64, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape), dtype)


def bools(*shape, seed=0):
    return np.asarray(real(*shape, seed=seed) > 0)


@functools.cache
def all_rows():
    """Every row, by "family: name"."""
    rows = {}
    for path in sorted(Path(__file__).parent.glob("rows_*.py")):
        for row in importlib.import_module(f"tests.op_table.{path.stem}").ROWS:
            name = f"{path.stem.removeprefix('rows_')}: {row.name}"
            assert rows.setdefault(name, row) is row, f"two rows are named {name!r}"
    return rows


def table_meshes():
    """A 1-D mesh; a 2-D one if the world allows; and one out of rank order that leaves rank 0 outside."""
    size = sw.world_size()
    meshes = [sw.init_mesh()]
    if size % 2 == 0 and size > 2:
        meshes.append(sw.init_mesh((2, -1)))
    if size > 1:
        meshes.append(sw.ProcessMesh(np.roll(np.arange(1, size), 1)))
    return meshes


@functools.cache
def _layouts(mesh, ndim, partial):
    return list(all_layouts(mesh, ndim, partial))


def _cases(row, mesh, chooser, limit):
    choices = [list(_layouts(mesh, a.ndim, "sum" if row.partial else None)) for a in row.arguments]
    if row.partial and mesh.ndim == 1 and mesh.size() == sw.world_size():
        for options, argument in zip(choices, row.arguments, strict=True):
            kinds = ["max", "min", "prod"] if FULL else [chooser.choice(["max", "min", "prod"])]
            options += [sw.DistAttr(mesh, [-1] * argument.ndim, {0: kind}) for kind in kinds]
    if FULL and math.prod(map(len, choices)) <= FULL_CASES:
        return list(itertools.product(*choices))
    if FULL:
        return [tuple(map(chooser.choice, choices)) for _ in range(FULL_CASES)]
    count = max(map(len, choices))
    columns = [itertools.cycle(chooser.sample(options, len(options))) for options in choices]
    cases = list(itertools.islice(zip(*columns, strict=True), count))
    if row.partial and len(choices) > 1:
        # Terms pass through a sum only where all operands have them, which a sample would seldom meet.
        cases.insert(1, tuple(sw.DistAttr(mesh, [-1] * a.ndim, [0]) for a in row.arguments))
    return cases[: min(limit or len(cases), row.layouts or len(cases))]


def check_row(row, meshes=None, device="cpu", limit=None):
    """Run a row on all ranks of the world, with at most `limit` cases a mesh. All ranks fail together."""
    chooser, findings = random.Random(f"{row.name} {sw.world_size()}"), _Findings(device)
    for mesh in meshes or table_meshes():
        for layouts in _cases(row, mesh, chooser, limit):
            findings.case = f"{row.name} on {mesh} with {', '.join(map(str, layouts))}"
            try:
                with np.errstate(all="ignore"):
                    _check_case(row, layouts, device, chooser, findings)
            except Exception as error:
                error.add_note(findings.case)
                raise
    findings.conclude()


def _check_case(row, layouts, device, chooser, findings):
    def place(array, layout):
        return distribute(array, layout) if device == "cpu" else distribute(array, layout).to(device)

    tensors = list(map(place, row.arguments, layouts))
    for position in row.differentiated if row.weights else ():
        tensors[position].requires_grad = True
    blocks = [tensor.local for tensor in tensors]
    before = [None if block is None else block.tobytes() for block in blocks]

    outputs = _as_list(row.function(*tensors))
    assert len(outputs) == len(row.expected), "the number of outputs differs from the reference's"
    for index, (output, expected) in enumerate(zip(outputs, row.expected, strict=True)):
        findings.compare(f"output {index}", output, expected, row.tolerance)

    tracked = [index for index in row.weights if getattr(outputs[index], "requires_grad", False)]
    for index in tracked:
        output = outputs[index]
        layout = chooser.choice(
            [output.dist_attr.reduced(), chooser.choice(_layouts(output.mesh, output.ndim, "sum"))]
        )
        output.backward(
            place(row.weights[index].astype(output.dtype), layout), retain_graph=index != tracked[-1]
        )
    for position, expected in row.gradients.items() if row.weights else ():
        gradient = tensors[position].grad
        gradient = np.zeros_like(expected) if gradient is None else gradient
        findings.compare(f"gradient {position}", gradient, expected, max(row.tolerance or 0, 1e-6))

    for position, (tensor, block) in enumerate(zip(tensors, blocks, strict=True)):
        if block is not None and block.tobytes() != before[position]:
            findings.fail(f"the block of argument {position} was written to")
        if tensor.dist_attr is not layouts[position] or not tensor.dist_attr.partial:
            findings.compare(
                f"argument {position} afterwards", tensor, row.arguments[position], row.tolerance
            )


class _Findings:
    """Each rank checks its own blocks, and the ranks confer once at the end of a row."""

    def __init__(self, device):
        self.device, self.case, self.failure = device, "", ""
        self.replicas, self.checksums = [], []

    def fail(self, message):
        self.failure = self.failure or f"rank {sw.rank()}, {self.case}: {message}"

    def compare(self, what, actual, expected, tolerance):
        if actual is None or expected is None:
            assert actual is expected, what
            return
        expected = np.asarray(expected)
        if not isinstance(actual, sw.DistTensor):
            return self._compare_values(what, np.asarray(actual), expected, tolerance)
        assert (actual.shape, actual.dtype, actual.device) == (expected.shape, expected.dtype, self.device), (
            f"{what} is {actual}, but NumPy gives {expected.dtype}{list(expected.shape)}"
        )
        if actual.dist_attr.partial:
            actual = actual.detach().reshard(actual.dist_attr.reduced())
        block = (actual if self.device == "cpu" else actual.detach().to("cpu")).local
        assert (block is None) == (sw.rank() not in actual.mesh), what
        if block is not None:
            self._compare_values(what, block, expected[(*actual.local_slices, ...)], tolerance)
        self.replicas.append((f"{self.case}: {what}", actual.dist_attr))
        self.checksums.append(0 if block is None else zlib.crc32(block.tobytes()))

    def _compare_values(self, what, block, expected, tolerance):
        if (block.shape, block.dtype) != (expected.shape, expected.dtype):
            same = False
        elif expected.dtype.kind in "biu":
            same = (block == expected).all()
        else:
            tolerance = tolerance or {2: 2e-2, 4: 2e-5}.get(expected.real.itemsize, 1e-10)
            wide = block.astype(complex), expected.astype(complex)
            same = (block == expected).all() or np.allclose(*wide, tolerance, tolerance, equal_nan=True)
        if not same:
            self.fail(f"{what} holds\n{block!r}\nbut NumPy gives\n{expected!r}")

    def conclude(self):
        checksums = _from_all_ranks(np.array([bool(self.failure), *self.checksums], np.int64))
        if checksums[:, 0].any():
            text = np.frombuffer(self.failure.encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES), np.uint8)
            raise AssertionError(_from_all_ranks(text)[checksums[:, 0].argmax()].tobytes().decode().rstrip())
        for (what, layout), by_rank in zip(self.replicas, checksums.T[1:], strict=True):
            seen = {}
            for rank in layout.mesh.ranks:
                shard = layout.mesh.index(rank, layout.sharded_dims)
                assert seen.setdefault(shard, by_rank[rank]) == by_rank[rank], f"{what}: replicas differ"


def _from_all_ranks(vector):
    shape = (sw.world_size(), len(vector))
    return sw.from_local(vector[None].copy(), sw.init_mesh(), [sw.Shard(0)], shape=shape).numpy()


def _as_list(result):
    return list(result) if isinstance(result, tuple | list) else [result]
