"""`numpy.random`, with NumPy's numbers for each seed. Without a seed, all ranks share one."""

from __future__ import annotations

import functools
import math
import secrets
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.io.agreement import first_said
from shardwise.numpy import draws
from shardwise.numpy.arrays import Distributed
from shardwise.numpy.creation import as_lengths, asarray
from shardwise.numpy.dispatch import Operands, call_function, holds_tensors
from shardwise.numpy.namespace import mirror
from shardwise.ops.placement import is_large
from shardwise.runtime.mode import require_values

# Each distribution's parameters. `size` follows them.
_PARAMETERS = {
    name: parameters.split()
    for parameters, names in {
        "": "random random_sample standard_cauchy standard_exponential standard_normal",
        "a": "pareto power weibull zipf",
        "a b": "beta",
        "alpha": "dirichlet",
        "df": "chisquare standard_t",
        "df nonc": "noncentral_chisquare",
        "dfnum dfden": "f",
        "dfnum dfden nonc": "noncentral_f",
        "lam": "poisson",
        "left mode right": "triangular",
        "loc scale": "gumbel laplace logistic normal",
        "low high": "integers randint uniform",
        "mean cov": "multivariate_normal",
        "mean scale": "wald",
        "mean sigma": "lognormal",
        "mu kappa": "vonmises",
        "n p": "binomial negative_binomial",
        "n pvals": "multinomial",
        "ngood nbad nsample": "hypergeometric",
        "p": "geometric logseries",
        "scale": "exponential rayleigh",
        "shape": "standard_gamma",
        "shape scale": "gamma",
    }.items()
    for name in names.split()
}
_GIVE_VECTORS = ("dirichlet", "multinomial", "multivariate_normal")


def _shared(value: Any) -> Any:
    """Rank 0's."""
    require_values("seeding all ranks alike")
    return first_said(value)


def _seed(seed: Any) -> Any:
    return _shared(secrets.randbits(128)) if seed is None else seed


def _distribution(source: Any, name: str, *args: Any, **options: Any) -> Any:
    names = [*_PARAMETERS[name], "size"]
    method, rest = getattr(source, name), args[len(names) :]
    options = dict(zip(names, args, strict=False), **options)
    if type(out := options.get("out")) is Distributed:
        # NumPy fills memory in its order.
        target = out.T if out.flags.fnc else out
        target[...] = _distribution(source, name, **options | {"out": None, "size": target.shape})
        return out
    size = options.pop("size", None)
    arrays = {key: options[key] for key in names if key in options and np.ndim(options[key])}
    if name in _GIVE_VECTORS:
        shape = None if size is None or holds_tensors(list(arrays.values())) else as_lengths(size)
        arrays = {}
    elif size is None:
        shape = np.broadcast_shapes(*map(np.shape, arrays.values())) if arrays else None
    else:
        shape = as_lengths(size)
    # A number may have up to eight bytes.
    if shape is None or out is not None or not is_large(shape, np.dtype(float)):
        return _call(method, names, {**options, "size": size}, rest)
    if np.broadcast_shapes(shape, *map(np.shape, arrays.values())) != shape:
        raise ArgumentError(f"{name}: its parameters do not broadcast to the size {shape}")
    if name in ("normal", "uniform") and holds_tensors(list(arrays.values())):
        return _shifted_and_scaled(source, name, shape, **options)
    return _in_pieces(source, name, shape, Operands((), options).whole(name)[1], list(arrays), rest)


def _call(method: Any, names: list[str], options: dict[str, Any], rest: tuple[Any, ...]) -> Any:
    leading = [options.pop(key, None) for key in names] if rest else []
    return Operands((*leading, *rest), options).call_on_whole(method)


def _shifted_and_scaled(source: Any, name: str, shape: Any, **options: Any) -> Any:
    """As NumPy computes these two, so that distributed parameters stay where they are."""
    first, second = (
        asarray(options.get(key, default), float)
        for key, default in zip(_PARAMETERS[name], (0, 1), strict=True)
    )
    scale = second if name == "normal" else second - first
    if (name == "normal" or isinstance(source, np.random.Generator)) and (scale < 0).any():
        raise ArgumentError("scale < 0" if name == "normal" else "high - low < 0")
    return first + scale * _distribution(source, "standard_normal" if name == "normal" else "random", shape)


def _in_pieces(
    source: Any, name: str, shape: Any, options: dict[str, Any], arrays: list[str], rest: tuple[Any, ...]
) -> Any:
    names, method = [*_PARAMETERS[name], "size"], getattr(source, name)
    spread = {key: np.broadcast_to(options[key], shape) for key in arrays}

    def call(size: Any, **replaced: Any) -> np.ndarray:
        given = options | replaced | {"size": size}
        return method(*[given.pop(key, None) for key in names if rest], *rest, **given)

    nothing = call(0, **{key: values.flat[:0] for key, values in spread.items()})
    width = math.prod(nothing.shape[1:])
    if nothing.ndim > 2 or not is_large(shape, nothing.dtype):
        return Operands((shape,), {}).call(call)

    def draw(start: int, count: int) -> np.ndarray:
        return call(-(-count // width), **{key: x.flat[start : start + count] for key, x in spread.items()})

    bits = source.bit_generator if isinstance(source, np.random.Generator) else source._bit_generator
    kind = draws.Stream
    if name in ("random", "random_sample", "uniform") and isinstance(
        bits, np.random.PCG64 | np.random.PCG64DXSM
    ):
        kind = draws.JumpingStream
    elif nothing.dtype.itemsize < 4:
        kind = draws.PackedStream
    shape += nothing.shape[1:]
    return draws.own_part(kind(bits, draw, math.prod(shape), nothing.dtype), shape)


def _choice(
    source: Any, a: Any, size: Any = None, replace: bool = True, p: Any = None, axis: int = 0, **options: Any
) -> Any:
    population = asarray(a)
    is_many = replace and size is not None and is_large(as_lengths(size), np.dtype(int))
    is_legacy = isinstance(source, np.random.RandomState)
    if not (is_many or (type(population) is Distributed and population.ndim)) or (
        is_legacy and population.ndim > 1
    ):
        options |= {"axis": axis} if axis else {}
        return Operands((a, size, replace, p), options).call_on_whole(source.choice)
    count = population.shape[axis] if population.ndim else population.item()
    (p,), _ = Operands((p,), {}).whole("choice")
    if is_many:
        shape = as_lengths(size)
        stream = draws.Stream(
            None, lambda _, n: source.choice(count, n, p=p), math.prod(shape), np.dtype(int)
        )
        picks = draws.own_part(stream, shape)
    else:
        picks = source.choice(count, size, replace, p, **options)
    return call_function(np.take, (population, picks, axis), {}) if population.ndim else picks


def _permutation(source: Any, x: Any, axis: int = 0) -> Any:
    if type(x) is not Distributed or not x.ndim:
        return Operands((x,), {"axis": axis} if axis else {}).call_on_whole(source.permutation)
    return np.take(x, asarray(source.permutation(x.shape[axis])), axis)


def _shuffle(source: Any, x: Any, axis: int = 0) -> None:
    if type(x) is Distributed:
        x[...] = _permutation(source, x, axis)
    else:
        source.shuffle(np.asarray(x) if isinstance(x, np.ndarray) else x, **({"axis": axis} if axis else {}))


def _permuted(source: Any, x: Any, *, axis: Any = None, out: Any = None) -> Any:
    result = Operands((x,), {"axis": axis}).call_on_whole(source.permuted)
    if out is not None:
        out[...] = result
    return result if out is None else out


_METHODS: dict[str, Callable[..., Any]] = {
    **{
        name: functools.partial(lambda name, source, *a, **o: _distribution(source, name, *a, **o), name)
        for name in _PARAMETERS
    },
    "choice": _choice,
    "permutation": _permutation,
    "permuted": _permuted,
    "shuffle": _shuffle,
    "rand": lambda source, *shape: _distribution(source, "random_sample", shape or None),
    "randn": lambda source, *shape: _distribution(source, "standard_normal", shape or None),
    "seed": lambda source, seed=None: source.seed(_legacy_seed(seed)),
}


def _legacy_seed(seed: Any) -> Any:
    return np.random.SeedSequence(_seed(None)).generate_state(4) if seed is None else seed


def _method(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **options: Any) -> Any:
        if name in _METHODS:
            return _METHODS[name](self._source, *args, **options)
        return Operands(args, options).call_on_whole(getattr(self._source, name))

    return method


def _delegating(kind: type) -> type:
    """NumPy's methods call each other, so they run on a plain generator, `_source`, with the same bits."""
    for name, original in vars(kind.__mro__[1]).items():
        if not name.startswith("_") and callable(original) and name != "spawn":
            setattr(kind, name, functools.wraps(original, updated=())(_method(name)))
    return kind


@_delegating
class Generator(np.random.Generator):
    def __init__(self, bit_generator: Any) -> None:
        super().__init__(bit_generator)
        self._source = np.random.Generator(bit_generator)

    def __reduce__(self) -> Any:
        return Generator, (self.bit_generator,)


@_delegating
class RandomState(np.random.RandomState):
    def __init__(self, seed: Any = None) -> None:
        self._source = (
            seed if type(seed) is np.random.RandomState else np.random.RandomState(_legacy_seed(seed))
        )
        super().__init__(self._source._bit_generator)

    def __reduce__(self) -> Any:
        return RandomState, (self._source,)


def default_rng(seed: Any = None) -> Generator:
    """NumPy's `default_rng`."""
    return (
        seed if isinstance(seed, Generator) else Generator(np.random.default_rng(_seed(seed)).bit_generator)
    )


def _seeded_alike(kind: Any, parameter: str) -> type:
    def __init__(self: Any, *args: Any, **options: Any) -> None:
        seed = args[0] if args else options.pop(parameter, None)
        kind.__init__(self, seed if options.get("key") is not None else _seed(seed), *args[1:], **options)

    def __reduce__(self: Any) -> Any:
        # Building a copy must not need the other ranks.
        _, arguments, *state = kind.__reduce__(self)
        return _, (kind, *arguments[1:]), *state

    return type(
        kind.__name__, (kind,), {"__init__": __init__, "__reduce__": __reduce__, "__module__": __name__}
    )


SeedSequence = _seeded_alike(np.random.SeedSequence, "entropy")
MT19937, PCG64, PCG64DXSM, Philox, SFC64 = (
    _seeded_alike(getattr(np.random, name), "seed")
    for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")
)

# NumPy's own global generator, so that `seed` also reaches the libraries that draw from it.
_global = RandomState(np.random.mtrand._rand)
_is_shared = False


def _of_global(name: str) -> Callable[..., Any]:
    @functools.wraps(getattr(np.random, name), updated=())
    def function(*args: Any, **options: Any) -> Any:
        global _is_shared
        if not _is_shared and name not in ("seed", "set_state"):
            state: Any = np.random.get_state()
            np.random.set_state(_shared([state[0], state[1].tolist(), *state[2:]]))
        _is_shared = True
        return getattr(_global, "random_sample" if name in ("ranf", "sample") else name)(*args, **options)

    return function


globals().update({name: _of_global(name) for name in np.random.__all__ if hasattr(_global, name)})
ranf, sample = _of_global("ranf"), _of_global("sample")
mirror(np.random, globals())

if TYPE_CHECKING:

    def __getattr__(name: str) -> Any: ...
