"""What all optimizers share: which rank updates which part, and the state dict."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from shardwise.backend.dtypes import HALF_FLOATS, working_dtype
from shardwise.errors import ArgumentError, ShapeError, UsageError
from shardwise.layout import DistAttr
from shardwise.ops.creation import zeros
from shardwise.ops.elementwise.ufuncs import astype
from shardwise.ops.nn.sparse import is_sparse, merged
from shardwise.ops.reductions.basic import spread
from shardwise.optim.gradients import Params, reduce_gradients
from shardwise.optim.groups import Group, grouped
from shardwise.runtime.access import assign, history_of, overwrite, stored, writes_of
from shardwise.runtime.dispatch import Function
from shardwise.runtime.mode import before_change, no_grad
from shardwise.runtime.moves import moved
from shardwise.runtime.operands import as_tensor, replicated
from shardwise.runtime.tensor import DistTensor

Settings = Mapping[str, Any]


class Optimizer:
    """Settings such as `lr` are attributes, and may be changed between steps."""

    _update: ClassVar[Function]
    _settings: ClassVar[tuple[str, ...]]
    _splits_updates: ClassVar[bool]
    """Whether replicas share the work and the state of a large parameter, and then gather the result."""

    def __init__(self, params: Params | Iterable[Mapping[str, Any]]) -> None:
        self._params, self._groups = grouped(params)
        if not self._params:
            raise ArgumentError("the optimizer got no parameters")
        for name, param in self._params.items():
            if history_of(param) is not None:
                raise UsageError(
                    f"parameter {name} was computed from other tensors, so it gets no .grad; "
                    "use x = x.detach() and then x.requires_grad = True"
                )
        for group in self._groups:
            self._check_group(group)
        self._steps = dict.fromkeys(self._params, 0)
        self._writes = {name: writes_of(param) for name, param in self._params.items()}
        """Each parameter's count when its remainder was last right."""
        self._loaded: frozenset[str] = frozenset()
        """The parameters whose state was loaded since their last update."""
        self._dtypes = {name: param.dtype for name, param in self._params.items()}
        self._state: dict[str, dict[str, DistTensor | None]] = {}
        for name, param, settings in self._members():
            used = {"remainder": param.dtype in HALF_FLOATS, **self._state_in_use(settings)}
            self._state[name] = {key: _zeros_view(param) if on else None for key, on in used.items()}

    def __setattr__(self, name: str, value: Any) -> None:
        before_change(self)
        super().__setattr__(name, value)

    @property
    def params(self) -> list[DistTensor]:
        return list(self._params.values())

    @property
    def param_groups(self) -> list[Group]:
        """Dicts of "params" and settings. A setting written there overrides the optimizer's."""
        return [Group(self, index) for index in range(len(self._groups))]

    def _settings_of(self, group: Mapping[str, Any]) -> dict[str, Any]:
        return {**{name: getattr(self, name) for name in self._settings}, **group}

    def _members(self) -> Iterator[tuple[str, DistTensor, Settings]]:
        for settings in map(self._settings_of, self._groups):
            yield from ((name, self._params[name], settings) for name in settings["params"])

    def zero_grad(self) -> None:
        """Drop all gradients."""
        for param in self._params.values():
            param.grad = None

    def step(self) -> None:
        """Update each parameter that has a gradient."""
        # The planners put the old ones back.
        self._steps, self._writes = dict(self._steps), dict(self._writes)
        with no_grad():
            reduce_gradients(self._params.values(), "optimizer", self._splits_updates)
            for name, param, settings in self._members():
                if param.grad is not None:
                    self._apply(name, param, param.grad, settings)

    def _apply(self, name: str, param: DistTensor, grad: Any, settings: Settings) -> None:
        if param.dtype != self._dtypes[name]:
            raise UsageError(f"parameter {name} has become {param.dtype}; make the optimizer after astype")
        if (remainder := self._state[name]["remainder"]) is not None and writes_of(param) != self._writes[
            name
        ]:
            assign(remainder, self._valid_remainder(name, param, remainder))
        layout, state = grad.dist_attr, list(self._state[name].values())
        for tensor in state:
            if tensor is not None and (tensor.dist_attr is not layout or tensor.device != param.device):
                here = tensor if tensor.device == param.device else tensor.to(param.device)
                assign(tensor, moved(here, layout, "optimizer"))
        dtype = working_dtype(param.dtype)
        count = self._steps[name] + 1
        values = self._numbers(count, settings, self._state[name])
        numbers = replicated(np.array(values, dtype), param.mesh, param.device, copy=False)
        self._steps[name] = count
        ids, grad = merged(grad) if is_sparse(grad) else (None, grad)
        home, changed = param.dist_attr, (param, *state)
        donate = [index for index, tensor in enumerate(changed, 3) if tensor is not None]
        new, *new_state = self._update(grad, ids, numbers, *changed, layout=layout, donate=donate)
        overwrite(param, moved(new, home, "optimizer"))
        self._writes[name] = writes_of(param)
        if name in self._loaded:
            self._loaded -= {name}
        for tensor, value in zip(state, new_state, strict=True):
            if tensor is not None:
                assign(tensor, value)

    def _valid_remainder(self, name: str, param: DistTensor, remainder: DistTensor) -> DistTensor:
        """What rounding lost belongs to the value that was rounded, and not to one written since."""
        if writes_of(param) == self._writes[name]:
            return remainder.detach()
        if name not in self._loaded:
            return _zeros_view(remainder)
        # A checkpoint's weights may be loaded after its optimizer. Theirs is a remainder that rounds away.
        value = moved(stored(param), remainder.dist_attr, "optimizer").to(remainder.device)
        kept: Any = np.where(
            astype(astype(value, remainder.dtype) + remainder, param.dtype) == value, remainder, 0
        )
        return kept

    def _state_in_use(self, settings: Settings) -> dict[str, bool]:
        """The update's state tensors in order, and which of them these settings need."""
        raise NotImplementedError

    def _numbers(self, step: int, settings: Settings, state: Mapping[str, Any]) -> Sequence[float]:
        """What the kernel needs for a parameter's update number `step`, counted from 1."""
        raise NotImplementedError

    def _check_group(self, group: Mapping[str, Any]) -> None:
        if unknown := [key for key in group if key not in ("params", "name", *self._settings)]:
            raise ArgumentError(f"{type(self).__name__} has no setting {unknown[0]!r}, only {self._settings}")
        self._check_settings(self._settings_of(group))

    def _check_settings(self, settings: Settings) -> None:
        for name in self._settings:
            value = settings[name]
            if np.asarray(value).dtype.kind not in "biuf" or not np.all(np.asarray(value) >= 0):
                raise ArgumentError(f"{name} must be a number that is not negative, but is {value!r}")

    def state_dict(self) -> dict[str, Any]:
        """Settings, step counts and state tensors, as `sw.save` takes them. Later steps do not change it."""
        saved = {
            name: {key: tensor.detach() for key, tensor in state.items() if tensor is not None}
            for name, state in self._state.items()
        }
        for name, state in saved.items():
            if "remainder" in state:
                state["remainder"] = self._valid_remainder(name, self._params[name], state["remainder"])
        groups = [{key: np.asarray(value).tolist() for key, value in group.items()} for group in self._groups]
        has_groups = len(groups) > 1 or len(groups[0]) > 1
        return {
            **({"groups": groups} if has_groups else {}),
            "settings": {name: np.asarray(getattr(self, name)).tolist() for name in self._settings},
            "steps": dict(self._steps),
            "state": saved,
        }

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        """Continue from a `state_dict`, whose tensors may have any mesh and layout."""
        if set(saved) - {"groups"} != {"settings", "steps", "state"} or set(saved["settings"]) != set(
            self._settings
        ):
            raise ArgumentError(f"this is not the state_dict() of {type(self).__name__}")
        if odd := set(saved["steps"]) ^ set(self._params):
            raise ArgumentError(
                f"the state is for other parameters: only one side has {sorted(odd)[:3]}; "
                "give the optimizer the same ones, in the same order or under the same names"
            )
        groups = self._loaded_groups(saved.get("groups"))
        changes = []
        for name, param in self._params.items():
            state = {key: tensor for key, tensor in self._state[name].items() if tensor is not None}
            values = saved["state"].get(name, {})
            if set(values) != set(state):
                raise ArgumentError(
                    f"parameter {name} was saved with the state {sorted(values)}, but needs {sorted(state)}; "
                    "use the momentum and dtype that it was trained with"
                )
            for key, tensor in state.items():
                value = as_tensor(values[key], param).detach()
                if value.shape != param.shape:
                    raise ShapeError(f"parameter {name} has shape {param.shape}, its state {value.shape}")
                changes.append((tensor, value, param))
        for tensor, value, param in changes:
            layout: DistAttr = tensor.dist_attr if tensor.mesh == param.mesh else param.dist_attr
            assign(tensor, astype(moved(value, layout, "load_state_dict"), tensor.dtype).to(param.device))
        self._steps = {name: int(saved["steps"][name]) for name in self._params}
        self._writes = {name: writes_of(param) for name, param in self._params.items()}
        self._loaded = frozenset(self._params)
        for name, value in saved["settings"].items():
            setattr(self, name, _as_setting(value))
        self._groups = groups

    def _loaded_groups(self, saved: Sequence[Mapping[str, Any]] | None) -> list[dict[str, Any]]:
        """A state that was saved without groups leaves several as they are."""
        if saved is None:
            return self._groups if len(self._groups) > 1 else [{"params": self._groups[0]["params"]}]
        if [set(group["params"]) for group in saved] != [set(group["params"]) for group in self._groups]:
            raise ArgumentError("the state is for other parameter groups; give the optimizer the same ones")
        return [
            {key: _as_setting(value) for key, value in group.items()} | {"params": own["params"]}
            for group, own in zip(saved, self._groups, strict=True)
        ]


def _as_setting(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def _zeros_view(param: DistTensor) -> DistTensor:
    """Zeros that take no memory until they are first written, when it is known which part a rank needs."""
    zero = zeros((), param.mesh, dtype=working_dtype(param.dtype), device=param.device)
    return spread(zero, param, None)
