"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from shardwise.errors import UsageError
from shardwise.ops.nn.updates import sgd_update
from shardwise.optim.gradients import Params
from shardwise.optim.optimizer import Optimizer, Settings


class SGD(Optimizer):
    """Gradient descent, with momentum and weight decay as in `torch.optim.SGD`."""

    _update = sgd_update
    _settings = ("lr", "momentum", "weight_decay", "nesterov")
    _splits_updates = False

    def __init__(
        self,
        params: Params | Iterable[Mapping[str, Any]],
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        self.lr, self.momentum, self.weight_decay, self.nesterov = lr, momentum, weight_decay, nesterov
        super().__init__(params)

    def _state_in_use(self, settings: Settings) -> dict[str, bool]:
        return {"velocity": bool(settings["momentum"])}

    def _numbers(self, step: int, settings: Settings, state: Mapping[str, Any]) -> Sequence[float]:
        if (momentum := settings["momentum"]) and state["velocity"] is None:
            raise UsageError("this SGD was made without momentum and keeps no velocity; make a new one")
        shares = (1.0, momentum) if settings["nesterov"] else (0.0, 1.0)
        return settings["lr"], settings["weight_decay"], momentum, *shares
