"""The array API standard: the namespace in which scikit-learn, SciPy and xarray find a tensor's functions.

It is NumPy's namespace, except that new arrays are tensors on one mesh.
"""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from shardwise.backend.devices import device_of, module_for, to_device
from shardwise.errors import ArgumentError, ShardwiseError
from shardwise.layout import ProcessMesh, as_shape
from shardwise.ops import creation
from shardwise.ops.placement import is_held, is_large, split_layout
from shardwise.runtime.distribute import shard_tensor
from shardwise.runtime.mode import switched
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves

_DISPATCHING = type(np.sum)
_DLPACK_DEVICES = {"cpu": 1, "cuda": 2}


class _NoSharing(ShardwiseError, BufferError):
    pass


def _leaving_split(function: Callable[..., Any]) -> Callable[..., Any]:
    return switched(released_layouts=False)(function)


class _Mirror(ModuleType):
    """One of NumPy's modules. Its functions leave their results split."""

    def __init__(self, name: str, source: ModuleType) -> None:
        super().__init__(name)
        self._source = source

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") and name != "__array_api_version__":
            raise AttributeError(name)
        member = getattr(self._source, name)
        if isinstance(member, ModuleType):
            member = _Mirror(f"{self.__name__}.{name}", member)
        elif isinstance(member, _DISPATCHING):
            member = _leaving_split(member)
        setattr(self, name, member)
        return member


class _Info:
    def capabilities(self) -> Any:
        return np.__array_namespace_info__().capabilities()

    def default_device(self) -> str:
        return "cpu"

    def devices(self) -> list[str]:
        return ["cpu", "cuda"] if importlib.util.find_spec("cupy") else ["cpu"]

    def default_dtypes(self, *, device: Any = None) -> Any:
        return np.__array_namespace_info__().default_dtypes()

    def dtypes(self, *, device: Any = None, kind: Any = None) -> Any:
        return np.__array_namespace_info__().dtypes(kind=kind)


class Namespace(_Mirror):
    """The functions that make arrays, and those whose options NumPy lacks."""

    __array_namespace_info__ = _Info

    def __init__(self, mesh: ProcessMesh) -> None:
        super().__init__("shardwise", np)
        self._mesh = mesh
        for name in ("fftfreq", "rfftfreq"):
            setattr(self.fft, name, functools.partial(self._frequencies, getattr(np.fft, name)))
        for name in ("empty_like", "zeros_like", "ones_like", "full_like", "astype"):
            setattr(self, name, functools.partial(self._like, getattr(np, name)))
        for name in ("finfo", "iinfo"):
            setattr(self, name, functools.partial(_limits, getattr(np, name)))

    def _where(self, shape: Any, dtype: Any, device: Any) -> dict[str, Any]:
        shape = as_shape(shape)
        layout = split_layout(shape, self._mesh) if is_large(shape, np.dtype(dtype)) else None
        return {"mesh": self._mesh, "placements": layout, "device": device}

    def asarray(self, obj: Any, /, dtype: Any = None, *, device: Any = None, copy: bool | None = None) -> Any:
        """Strings, dates and the like stay NumPy's."""
        if isinstance(obj, list | tuple) and leaves(obj, DistTensor):
            obj = np.stack(
                [
                    self.asarray(part, dtype, device=device or leaves(obj, DistTensor)[0].device)
                    for part in obj
                ]
            )
        if not isinstance(obj, DistTensor):
            array = obj if device_of(obj) != "cpu" else np.asarray(obj, dtype)
            if not is_held(array.dtype):
                return array
            result = shard_tensor(array, **self._where(array.shape, array.dtype, device))
        else:
            result = obj if device in (None, obj.device) else obj.to(device)
        result = result if dtype is None else result.astype(dtype, copy=False)
        if copy is False and result is not obj:
            raise ArgumentError("asarray cannot make this tensor without a copy; pass copy=None")
        return result.copy() if copy else result

    def from_dlpack(self, x: Any, /, *, device: Any = None, copy: bool | None = None) -> Any:
        if not isinstance(x, DistTensor):
            x = module_for(
                "cuda" if x.__dlpack_device__()[0] == _DLPACK_DEVICES["cuda"] else "cpu"
            ).from_dlpack(x)
        return self.asarray(x, device=device, copy=copy)

    def full(self, shape: Any, fill_value: Any, dtype: Any = None, *, device: Any = None) -> Any:
        if dtype is None:
            dtype = getattr(fill_value, "dtype", None) or np.asarray(fill_value).dtype
        if not is_held(np.dtype(dtype)):
            return np.full(shape, fill_value, dtype)
        return creation.full(shape, fill_value, dtype=dtype, **self._where(shape, dtype, device))

    def zeros(self, shape: Any, dtype: Any = None, *, device: Any = None) -> Any:
        return (
            self.full(shape, 0.0, dtype, device=device)
            if is_held(np.dtype(dtype))
            else np.zeros(shape, dtype)
        )

    empty = zeros

    def ones(self, shape: Any, dtype: Any = None, *, device: Any = None) -> Any:
        return self.full(shape, 1.0, dtype, device=device)

    def arange(
        self, start: Any, /, stop: Any = None, step: Any = 1, dtype: Any = None, *, device: Any = None
    ) -> Any:
        start, stop, step = map(_number, (0, start, step) if stop is None else (start, stop, step))
        length = max(int((stop - start) / (step or 1)), 0)
        return creation.arange(start, stop, step, dtype=dtype, **self._where(length, dtype, device))

    def linspace(
        self, start: Any, stop: Any, /, num: int = 50, *, dtype: Any = None, device: Any = None,
        endpoint: bool = True,
    ) -> Any:  # fmt: skip
        where = self._where(num, dtype, device)
        return creation.linspace(_number(start), _number(stop), num, endpoint=endpoint, dtype=dtype, **where)

    def eye(
        self, n_rows: int, n_cols: Any = None, /, k: int = 0, dtype: Any = None, *, device: Any = None
    ) -> Any:
        shape = (n_rows, n_rows if n_cols is None else n_cols)
        return creation.eye(*shape, k, dtype=dtype, **self._where(shape, dtype, device))

    def _like(self, function: Any, x: Any, /, *args: Any, device: Any = None, **options: Any) -> Any:
        return self.asarray(function(x, *args, **options), device=device)

    def _frequencies(
        self, function: Any, n: int, /, d: float = 1.0, *, dtype: Any = None, device: Any = None
    ) -> Any:
        return self.asarray(function(n, d), dtype, device=device)

    @_leaving_split
    def sort(self, x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Any:
        ordered = np.sort(x, axis, stable=stable)
        return np.flip(ordered, axis).copy() if descending else ordered

    @_leaving_split
    def argsort(self, x: Any, /, axis: int = -1, *, descending: bool = False, stable: bool = True) -> Any:
        if not descending:
            return np.argsort(x, axis, stable=stable)
        # Sorting backwards and flipping that keeps equal elements in their order.
        return x.shape[axis] - 1 - np.flip(np.argsort(np.flip(x, axis), axis, stable=stable), axis)


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, DistTensor) else value


def _limits(function: Any, kind: Any, /) -> Any:
    return function(kind.dtype if isinstance(kind, DistTensor) else kind)


_namespace_on = functools.cache(Namespace)


def namespace_of(x: DistTensor, /, *, api_version: str | None = None) -> Namespace:
    if api_version is not None and not "2021.12" <= api_version <= np.__array_api_version__:
        raise ArgumentError(
            f"the array API's versions go up to {np.__array_api_version__}, not {api_version}"
        )
    return _namespace_on(x.mesh)


def dlpack(x: DistTensor, /, *, copy: bool | None = None, **options: Any) -> Any:
    """A copy of the whole value, as `np.asarray` gives. Collective."""
    if copy is False:
        raise _NoSharing("a tensor shares no memory; pass copy=None, or export this rank's block, x.local")
    return to_device(np.asarray(x), x.device).__dlpack__(**options)


def dlpack_device(x: DistTensor) -> tuple[int, int]:
    return _DLPACK_DEVICES[x.device], 0 if x.device == "cpu" else module_for(x.device).cuda.Device().id
