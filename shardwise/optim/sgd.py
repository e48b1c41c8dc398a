"""Stochastic gradient descent."""

from collections.abc import Iterable

from shardwise.runtime.mode import no_grad
from shardwise.runtime.tensor import DistTensor


class SGD:
    def __init__(self, params: Iterable[DistTensor], lr: float) -> None:
        self.params = list(params)
        self.lr = lr

    def step(self) -> None:
        with no_grad():
            for param in self.params:
                if param.grad is not None:
                    param -= self.lr * param.grad

    def zero_grad(self) -> None:
        for param in self.params:
            param.grad = None
