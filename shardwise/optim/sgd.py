"""Stochastic gradient descent."""

from __future__ import annotations

from collections.abc import Sequence

from shardwise.errors import UsageError
from shardwise.ops.nn.updates import sgd_update
from shardwise.optim.gradients import Params
from shardwise.optim.optimizer import Optimizer


class SGD(Optimizer):
    """Gradient descent, with momentum and weight decay as in `torch.optim.SGD`."""

    _update = sgd_update
    _settings = ("lr", "momentum", "weight_decay", "nesterov")
    _splits_updates = False

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        *,
        momentum: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
    ) -> None:
        self.lr, self.momentum, self.weight_decay, self.nesterov = lr, momentum, weight_decay, nesterov
        self._has_velocity = bool(momentum)
        super().__init__(params, {"velocity": self._has_velocity})

    def _numbers(self, step: int) -> Sequence[float]:
        if self.momentum and not self._has_velocity:
            raise UsageError("this SGD was made without momentum and keeps no velocity; make a new one")
        shares = (1.0, self.momentum) if self.nesterov else (0.0, 1.0)
        return self.lr, self.weight_decay, self.momentum, *shares
