"""Seeded programs of views, writes and scalars run under NumPy and under the layer, and must agree."""

import random

import numpy as np
import pytest

import shardwise as sw
import shardwise.numpy as snp
from tests.support import slow

pytestmark = pytest.mark.filterwarnings("error")

LINES = 30


class Writer:
    """Writes a program line by line, and runs it under NumPy to know the shapes."""

    def __init__(self, seed):
        self.rng, self.names, self.lines = random.Random(seed), {"np": np}, []
        self.add("s0 = np.float64(2)")
        for _ in range(2):
            self.add(self.creation())
        while len(self.lines) < LINES:
            kinds = [self.creation, *[self.view] * 5, *[self.copy] * 2, *[self.write] * 5, *[self.scalar] * 2]
            self.add(self.rng.choice(kinds)())

    def add(self, line):
        """Only writes to read-only views are kept among the lines that fail."""
        try:
            exec(line, self.names)
        except (ValueError, IndexError, TypeError, np.exceptions.ComplexWarning) as error:
            if "read-only" in str(error) and not line.startswith("for"):
                self.lines.append(f"with raises(ValueError): {line}")
        else:
            self.lines.append(line)

    def new(self, letter="a"):
        return f"{letter}{len(self.lines)}"

    def pick(self, kind=np.ndarray):
        found = [(name, x) for name, x in self.names.items() if isinstance(x, kind) and name[0] in "as"]
        return self.rng.choice(found[-6:])

    def creation(self):
        shape = tuple(self.rng.choice([1, 2, 3, 4, 6, 7]) for _ in range(self.rng.randint(1, 3)))
        counted = f"np.arange({np.prod(shape)}.0).reshape({shape})"
        forms = [
            counted,
            f"{counted} * (1 + 2j)",
            f"np.asfortranarray({counted})",
            f"np.ones({shape}, order='F')",
        ]
        return f"{self.new()} = {self.rng.choice([counted, *forms])}"

    def key(self, shape):
        entries = []
        for length in shape[: self.rng.randint(1, 3)]:
            ends = [self.rng.choice(["", "", 1, -1, self.rng.randint(-length, length)]) for _ in range(2)]
            cut = f"{ends[0]}:{ends[1]}:{self.rng.choice(['', '', '', 2, -1, -2, 3])}"
            entries += ["None"] * (self.rng.random() < 0.1)
            entries.append(self.rng.choice([cut, cut, ":", str(self.rng.randrange(-length, length or 1))]))
        return ", ".join([*entries, "..."])

    def shape_of(self, size):
        first = self.rng.choice([n for n in range(1, size + 1) if size % n == 0] or [1])
        return self.rng.choice([(first, -1), (-1, first), (first, 1, -1), (2, -1, first), (-1,)])

    def view(self):
        name, a = self.pick()
        axis = self.rng.randrange(a.ndim or 1)
        forms = [
            *[f"{name}[{self.key(a.shape)}]"] * 5,
            *[f"{name}.reshape({self.shape_of(a.size)})"] * 3,
            f"{name}.reshape({self.shape_of(a.size)}, order='F')",
            f"{name}.ravel('{self.rng.choice('CCFAK')}')",
            f"{name}.transpose({self.rng.sample(range(a.ndim), a.ndim)})",
            f"{name}.T", f"{name}.real", f"{name}.imag", f"{name}.squeeze()", f"{name}.view()",
            f"{name}.diagonal()", f"np.flip({name}, {axis})", f"np.rot90({name})", f"np.atleast_3d({name})",
            f"np.moveaxis({name}, {axis}, 0)", f"np.expand_dims({name}, {axis})", f"np.asarray({name})",
            f"np.array_split({name}, 2, {axis})[1]", f"np.broadcast_to({name}, {(2, *a.shape)})",
            f"np.ascontiguousarray({name})",
        ]  # fmt: skip
        return f"{self.new()} = {self.rng.choice(forms)}"

    def copy(self):
        name, _ = self.pick()
        forms = [
            f"{name}.copy()", f"np.array({name})", f"{name}.flatten()", f"{name} + 1", f"-{name}",
            f"{name}.astype(complex)", f"{name}[{name}.real > 3]", f"{name} - {self.pick()[0]}",
            f"np.zeros_like({name})", f"{name}.flat[1::2]", f"{name}[[0, -1]].copy()",
        ]  # fmt: skip
        return f"{self.new()} = {self.rng.choice(forms)}"

    def write(self):
        (name, a), other, number = self.pick(), self.pick()[0], self.rng.randint(-9, 9)
        key, scalar = self.key(a.shape), self.pick(np.number)[0]
        value = self.rng.choice([number, f"{scalar}.real", f"{other}.real", f"np.flip({name})"])
        forms = [
            f"{name}[{key}] = {value}", f"{name}[{key}] += {value}", f"{name} += {value}",
            f"{name}[...] = {value}", f"{name} *= -1", f"{name}[{key}] = np.flip({name}[{key}]) + 1",
            f"np.subtract({value}, {name}, out={name})", f"np.add({name}[::-1], 1, out={name}[:])",
            f"np.negative({name}, out={name}, where={name}.real > 2)", f"{name}[{name}.real > 4] = {number}",
            f"{name}[[-1]] = {number}", f"{name}.flat[::3] = {number}", f"{name}.flat[-1] = {number}",
            f"{name}.fill({number})", f"{name}.real = {value} + 1", f"np.copyto({name}, {value})",
            f"np.clip(np.flip({name}).real, -5, 9, {name}.real)",
            f"for row in {name}: row += {number}",
        ]  # fmt: skip
        return self.rng.choice(forms)

    def scalar(self):
        (name, a), scalar = self.pick(), self.pick(np.number)[0]
        index = tuple(self.rng.randrange(length or 1) for length in a.shape)
        forms = [f"{name}.sum() / 64", f"{name}[{index}]", f"{name}.real.max()", f"{name}.flat[0]"]
        return self.rng.choice(
            [f"{self.new('s')} = {form}" for form in forms]
            + [f"{self.new('s')} = {scalar}; {self.new('s')} += 1"]
        )


def check(seed, wrap):
    written = Writer(seed)
    program, names = "\n".join(written.lines), {"np": snp, "raises": pytest.raises}
    wrap(lambda: exec(program, names))()
    for name, expected in written.names.items():
        if name[0] in "as":
            actual, where = names[name], f"{name} with seed {seed}:\n{program}"
            assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), where
            np.testing.assert_allclose(
                actual.numpy() if actual.ndim else actual, expected, 1e-12, 1e-12, err_msg=where
            )
            assert isinstance(actual, snp.ndarray) == isinstance(expected, np.ndarray), where


# With 100 bytes, small and distributed arrays meet.
@pytest.mark.ranks(3)
@pytest.mark.parametrize("wrap", [lambda f: f, sw.compile], ids=["eager", "compiled"])
@pytest.mark.parametrize("seeds", [range(12), slow(range(12, 140))], ids=["few", "many"])
def test_programs_agree_with_numpy(wrap, seeds, split_from, monkeypatch):
    for seed in seeds:
        split_from(100 * (seed % 2))
        monkeypatch.setattr("shardwise.runtime.tensor.GATHER_WARNING_BYTES", 100 * (seed % 2) + 17)
        check(seed + 1000 * (wrap is sw.compile), wrap)
