"""Adam with decoupled weight decay."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from shardwise.errors import ArgumentError
from shardwise.ops.nn.updates import adamw_update
from shardwise.optim.gradients import Params
from shardwise.optim.optimizer import Optimizer, Settings


class AdamW(Optimizer):
    """The update and the defaults of `torch.optim.AdamW`."""

    _update = adamw_update
    _settings = ("lr", "betas", "eps", "weight_decay")
    _splits_updates = True

    def __init__(
        self,
        params: Params | Iterable[Mapping[str, Any]],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
    ) -> None:
        self.lr, self.betas, self.eps, self.weight_decay = lr, betas, eps, weight_decay
        super().__init__(params)

    def _check_settings(self, settings: Settings) -> None:
        super()._check_settings(settings)
        if np.shape(betas := settings["betas"]) != (2,) or max(betas) >= 1:
            raise ArgumentError(f"betas are two numbers below 1, not {betas!r}")

    def _state_in_use(self, settings: Settings) -> dict[str, bool]:
        return {"mean": True, "square": True}

    def _numbers(self, step: int, settings: Settings, state: Mapping[str, Any]) -> Sequence[float]:
        lr, (first, second) = settings["lr"], settings["betas"]
        step_size, root_scale = lr / (1 - first**step), (1 - second**step) ** -0.5
        return (
            1 - lr * settings["weight_decay"],
            1 - first,
            1 - second,
            step_size,
            root_scale,
            settings["eps"],
        )
