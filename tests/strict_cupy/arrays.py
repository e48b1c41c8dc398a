"""An array that computes with NumPy, but keeps apart from the host as CuPy's does."""

import functools
import operator
import sys
import types

import numpy as np

from tests.strict_cupy.state import gpu

# The shape of the result depends on the values, so the host has to wait for them.
_WAITING = {"nonzero", "flatnonzero", "argwhere", "unique", "bincount", "compress", "extract", "histogram"}
_WAITING |= {"item", "tolist", "tobytes"}
_TAKING_HOST_DATA = {"asarray", "array", "asanyarray", "result_type", "can_cast", "take", "fill", "full"}
_VIEWS = {"reshape", "view", "transpose", "swapaxes", "squeeze", "broadcast_to", "moveaxis", "expand_dims"}
_SCALARS = (bool, int, float, complex, np.generic)


def compute(path, model, arguments, options):
    """Every call ends here, with host arrays for ours. tests/real_cupy repeats it on the real CuPy."""
    return model(*arguments, **options)


class Memory:
    pass


class ndarray:
    __slots__ = ("_host", "base", "data")
    __array_priority__ = 100
    __hash__ = None

    def __init__(self, host, base=None):
        if host.dtype.char not in "?bBhHiIlLqQefdFD" + "E" * (not gpu.version.startswith("13")):
            raise ValueError(f"Unsupported dtype {host.dtype}")
        self._host, self.base = host, base
        memory = Memory() if base is None else base.data.mem
        self.data = types.SimpleNamespace(ptr=host.ctypes.data if host.size else 0, mem=memory)

    shape, dtype, ndim, size, nbytes, itemsize, strides = (
        property(operator.attrgetter(f"_host.{name}"))
        for name in ("shape", "dtype", "ndim", "size", "nbytes", "itemsize", "strides")
    )
    T = property(lambda self: self.transpose())
    device = property(lambda self: types.SimpleNamespace(id=gpu.number))
    real = property(
        lambda self: _wrap(self._host.real, [self]), lambda self, v: self.real.__setitem__(..., v)
    )
    imag = property(
        lambda self: _wrap(self._host.imag, [self]), lambda self, v: self.imag.__setitem__(..., v)
    )

    @property
    def flags(self):
        return _Flags(self._host.flags.c_contiguous, self._host.flags.f_contiguous, self.base is None)

    @property
    def __cuda_array_interface__(self):
        """How mpi4py reaches the memory."""
        assert gpu.mpi_reads_device, "device memory was handed to an MPI that is not CUDA-aware"
        assert not gpu.busy, "device memory was handed to MPI before the stream was synchronized"
        return {**self._host.__array_interface__, "data": (self.data.ptr, False)}

    def __array__(self, *_, **__):
        raise TypeError("Implicit conversion to a NumPy array is not allowed. Please use `.get()`")

    def get(self, stream=None, order="C", out=None, blocking=True):
        out = np.empty(self.shape, self.dtype, order) if out is None else out
        assert type(out) is np.ndarray and (out.shape, out.dtype) == (self.shape, self.dtype)
        gpu.copies_in_flight.append((out, self._host.copy()))
        if blocking:
            gpu.synchronize("get")
        return out

    def set(self, arr, stream=None):
        assert type(arr) is np.ndarray and (arr.shape, arr.dtype) == (self.shape, self.dtype)
        assert self.flags.c_contiguous or self.flags.f_contiguous
        gpu.copies_in_flight.append((self._host, arr))

    def __getitem__(self, index):
        found = compute("cupy.ndarray.__getitem__", operator.getitem, (self._host, _index(self, index)), {})
        return _wrap(found, [self])

    def __setitem__(self, index, value):
        index = _index(self, index)
        if isinstance(value, ndarray):
            value = value._host
            drops_imaginary = value.dtype.kind == "c" and self.dtype.kind not in "bc"
            assert not (drops_imaginary and gpu.version.startswith("13")), "CuPy 13 cannot compile this copy"
        elif np.ndim(value) and not any(isinstance(part, np.ndarray) for part in index):
            raise ValueError("non-scalar numpy.ndarray cannot be used for fill")
        if (
            all(np.ndim(part) == 1 and part.dtype != bool for part in index[:-1])
            and index[:-1]
            and index[-1] is ...
        ):
            # Of writes to one place, any may win on a GPU. Here it is the first, which NumPy never picks.
            value = np.broadcast_to(value, self._host[index].shape)[::-1]
            index = tuple(part[::-1] for part in index[:-1])
        with np.errstate(all="ignore"):
            compute("cupy.ndarray.__setitem__", operator.setitem, (self._host, index, value), {})
        gpu.busy = True

    def __len__(self):
        return len(self._host)

    def __iter__(self):
        return (self[at] for at in range(len(self)))

    def __repr__(self):
        return f"strict_cupy.{self._host!r}"

    def __array_ufunc__(self, function, method, *inputs, **options):
        if "out" in options:
            (options["out"],) = options["out"]
        name = function.__name__
        twin = getattr(sys.modules["cupy"], name, None) or getattr(
            sys.modules["cupyx.scipy.special"], name, None
        )
        if twin is None or not all(isinstance(x, (ndarray, np.ndarray, *_SCALARS)) for x in inputs):
            return NotImplemented
        return (twin if method == "__call__" else getattr(twin, method))(*inputs, **options)

    def __array_function__(self, function, kinds, arguments, options):
        module = sys.modules.get(".".join(["cupy", *function.__module__.split(".")[1:]]))
        twin = getattr(module, function.__name__, function)
        if twin is function or not all(issubclass(kind, ndarray | np.ndarray) for kind in kinds):
            return NotImplemented
        return twin(*arguments, **options)


class _Flags(types.SimpleNamespace):
    """CuPy's has no `writeable`, and takes none."""

    def __init__(self, c_contiguous, f_contiguous, owndata):
        vars(self).update(c_contiguous=c_contiguous, f_contiguous=f_contiguous, owndata=owndata)

    def __setattr__(self, name, value):
        raise AttributeError(f"'Flags' object has no attribute {name!r}")


def _index(array, index):
    """For NumPy, with CuPy's habit: an index array that is out of range wraps around without a word."""
    parts = [
        part._host if isinstance(part, ndarray) else part
        for part in (index if type(index) is tuple else [index])
    ]
    parts = [np.asarray(part) if isinstance(part, list) else part for part in parts]
    masks = [isinstance(part, np.ndarray) and part.dtype == bool for part in parts]
    if any(masks):
        gpu.synchronize("a boolean mask")
    widths = [
        p.ndim if mask else int(p is not None and p is not ...) for p, mask in zip(parts, masks, strict=True)
    ]
    axis = 0
    for at, part in enumerate(parts):
        if (
            isinstance(part, np.ndarray)
            and part.dtype.kind in "iu"
            and axis < array.ndim
            and array.shape[axis]
        ):
            parts[at] = np.asarray(part.astype(np.int64) % array.shape[axis])
        axis += array.ndim - sum(widths) if part is ... else widths[at]
    # With an ellipsis, NumPy gives a 0-D view as CuPy does, and not a scalar.
    return tuple(parts) if any(part is ... for part in parts) else (*parts, ...)


def _wrap(result, inputs):
    if isinstance(result, tuple | list):
        return (list if isinstance(result, list) else tuple)(_wrap(part, inputs) for part in result)
    if not isinstance(result, np.ndarray | np.generic):
        return result
    if isinstance(result, np.ndarray) and not result.flags.writeable:
        # CuPy has no read-only arrays.
        result.flags.writeable = True
    for given in inputs:
        if result is given._host:
            return given
        if result.base is not None and (result.base is given._host or result.base is given._host.base):
            return ndarray(result, given if given.base is None else given.base)
    return ndarray(np.asarray(result))


def _unwrap(value, inputs, takes_host_data):
    if isinstance(value, ndarray):
        inputs.append(value)
        return value._host
    if isinstance(value, np.ndarray) and not takes_host_data:
        raise TypeError("Unsupported type <class 'numpy.ndarray'>")
    if type(value) in (tuple, list):
        return type(value)(_unwrap(part, inputs, takes_host_data) for part in value)
    return value


def _run(path, model, arguments, options):
    name = path.rpartition(".")[2]
    inputs, lenient = [], name in _TAKING_HOST_DATA
    arguments = _unwrap(arguments, inputs, lenient)
    options = {key: _unwrap(value, inputs, lenient) for key, value in options.items()}
    if name in ("sort", "argsort"):
        model = functools.partial(model, kind="stable")
    if name in _WAITING or (name == "where" and len(arguments) == 1):
        gpu.synchronize(name)
    with np.errstate(all="ignore"):
        try:
            result = compute(path, model, arguments, options)
        except np.linalg.LinAlgError as error:
            assert gpu.linalg_raises, f"CuPy returns garbage here, except under cupyx.errstate: {error}"
            raise
    if name in ("empty", "empty_like") and result.size:
        result.ravel("K").view(np.uint8)[...] = 0xFF
    if name in ("asarray", "array", "asanyarray") and not inputs:
        result = result.copy()
    if name == "count_nonzero":
        result = np.asarray(result)
    gpu.busy |= name not in _VIEWS
    return _wrap(result, inputs)


def function(path, model):
    def call(*arguments, **options):
        return _run(path, model, arguments, options)

    call.__name__ = path.rpartition(".")[2]
    return call


class ufunc:
    def __init__(self, path, model):
        self.path, self.model, self.__name__ = path, model, model.__name__
        self.nin, self.nout = model.nin, model.nout
        for name in ("reduce", "accumulate", "reduceat", "outer"):
            setattr(self, name, function(f"{path}.{name}", getattr(model, name)))

    def __call__(self, *arguments, **options):
        if gpu.version.startswith("13") and "dtype" not in options:
            arguments = _promoted_by_value(arguments)
        return _run(self.path, self.model, arguments, options)

    def at(self, a, indices, b=None):
        compute(f"{self.path}.at", self.model.at, (a._host, _index(a, indices), _unwrap(b, [], True)), {})
        gpu.busy = True


def _promoted_by_value(arguments):
    """As in NumPy 1: beside an array of its own kind, a scalar counts as the smallest type that holds it."""
    kinds = {x.dtype.kind.replace("u", "i") for x in arguments if isinstance(x, ndarray)}

    def smallest(x):
        if isinstance(x, ndarray) or np.asarray(x).dtype.kind.replace("u", "i") not in kinds:
            return x
        return np.asarray(x).item() if abs(x) < 65000 else np.min_scalar_type(x).type(x)

    return tuple(map(smallest, arguments))


def _convert(kind, array):
    return kind(array.get())


def _operator(name, order):
    def method(self, other):
        if getattr(other, "__array_ufunc__", ...) is None or not isinstance(
            other, (ndarray, np.ndarray, *_SCALARS)
        ):
            return NotImplemented
        twin = getattr(sys.modules["cupy"], name)
        return twin(self, other, out=self) if order == "i" else twin(*[self, other][:: -1 if order else 1])

    return method


_BINARY = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift", "matmul": "matmul", "divmod": "divmod",
}  # fmt: skip
_COMPARISONS = {
    "eq": "equal", "ne": "not_equal", "lt": "less", "le": "less_equal", "gt": "greater",
    "ge": "greater_equal",
}  # fmt: skip
for _table, _orders in ((_BINARY, ("", "r", "i")), (_COMPARISONS, ("",))):
    for _symbol, _name in _table.items():
        for _order in _orders:
            setattr(ndarray, f"__{_order}{_symbol}__", _operator(_name, _order))
for _symbol in ("neg", "pos", "abs", "invert"):
    setattr(ndarray, f"__{_symbol}__", function(f"cupy.ndarray.__{_symbol}__", getattr(operator, _symbol)))
for _kind in (bool, int, float, complex):
    setattr(ndarray, f"__{_kind.__name__}__", functools.partialmethod(lambda a, k: _convert(k, a), _kind))
for _name, _method in vars(np.ndarray).items():
    if callable(_method) and not _name.startswith("_") and _name != "setflags":
        setattr(ndarray, _name, function(f"cupy.ndarray.{_name}", _method))
