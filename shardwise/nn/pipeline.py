"""Pipeline parallelism: stages on their own meshes, on a one-forward-one-backward schedule."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from shardwise.comm.overlap import without_blocking_sends
from shardwise.errors import ArgumentError, DTypeError
from shardwise.layout import ProcessMesh
from shardwise.nn.parallel import on_mesh
from shardwise.ops.backward import backward_together
from shardwise.ops.elementwise.ufuncs import add_n
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor
from shardwise.runtime.trees import leaves, mapped

Links = list[tuple[DistTensor, DistTensor]]
"""Results of a stage that need a gradient, each with the leaf that stands for it in the next stage."""


class Pipeline:
    """Stages in order, each a mesh and a function on that mesh, which gets what the one before returned.

    That is a tensor, or a tuple that holds tensors. They go on to the next mesh with the shards that they
    have on mesh dims of the same names.
    """

    def __init__(self, stages: Sequence[tuple[ProcessMesh, Callable[[Any], Any]]]) -> None:
        if not stages or not all(isinstance(s, tuple) and isinstance(s[0], ProcessMesh) for s in stages):
            raise ArgumentError("a Pipeline takes a list of one or more (mesh, function) pairs")
        self.stages = list(stages)

    def __call__(self, x: Any) -> Any:
        """One input through all stages."""
        for stage in range(len(self.stages)):
            x = self._run(stage, self._sent(x, stage))
        return x

    def backward(
        self,
        inputs: Sequence[Any],
        targets: Sequence[Any],
        loss: Callable[[Any, Any], DistTensor],
        weights: Sequence[float] | None = None,
    ) -> DistTensor:
        """The mean of `loss(output, target)` over micro-batches, whose gradient is added to each `.grad`.

        If each loss is a mean over rows, their numbers as `weights` make this the whole batch's loss.
        A stage with k others after it keeps the activations of at most k + 1 micro-batches.
        """
        count, last = len(inputs), len(self.stages) - 1
        if not count or len(targets) != count:
            raise ArgumentError(
                f"got {count} inputs and {len(targets)} targets; give one for each micro-batch"
            )
        divisors = [count] * count if weights is None else _divisors(weights, count)
        received = {(0, batch): self._sent(x, 0) for batch, x in enumerate(inputs)}
        links: dict[tuple[int, int], Links] = {}
        losses = []

        def forward(stage: int, batch: int) -> Any:
            result = self._run(stage, received.pop((stage, batch)))
            if stage < last:
                return result
            # The mean over no rows is NaN, which a weight of 0 would not remove.
            if divisors[batch] == math.inf:
                return None
            result = loss(result, self._sent(targets[batch], last)) / divisors[batch]
            losses.append(result.detach())
            return result

        # Every rank walks the whole schedule, and waits only where it receives. So the stages fall into step
        # one forward pass apart, and each meets a neighbour just as the two have something for each other.
        with without_blocking_sends():
            for wave in range(count + last):
                stages = [stage for stage in range(last + 1) if 0 <= wave - stage < count]
                results = {stage: forward(stage, wave - stage) for stage in stages}
                if results.get(last) is not None:
                    results.pop(last).backward()
                for stage in reversed(range(last)):
                    gradients = _returned(links.pop((stage, wave - last), []))
                    if stage in results:
                        batch = wave - stage
                        received[stage + 1, batch], links[stage, batch] = self._passed_on(
                            results.pop(stage), stage + 1
                        )
                    backward_together(gradients)
                    del gradients
        return add_n(losses)

    def _run(self, stage: int, x: Any) -> Any:
        result = self.stages[stage][1](x)
        if not isinstance(result, DistTensor | tuple) or not leaves(result, DistTensor):
            raise DTypeError(
                f"pipeline stage {stage} returned a {type(result).__name__}, "
                "not a DistTensor or a tuple that holds some"
            )
        return result

    def _sent(self, x: Any, stage: int) -> Any:
        mesh = self.stages[stage][0]
        return mapped(lambda t: moved(t, on_mesh(t.dist_attr, mesh), "pipeline"), x, DistTensor)

    def _passed_on(self, results: Any, stage: int) -> tuple[Any, Links]:
        links = []

        def leaf(result: DistTensor) -> DistTensor:
            sent = self._sent(result.detach(), stage).detach()
            if result.requires_grad:
                sent.requires_grad = True
                links.append((result, sent))
            return sent

        return mapped(leaf, results, DistTensor), links


def _returned(links: Links) -> Links:
    """Each result with its gradient, if the next stage has found one."""
    return [
        (result, moved(leaf.grad, result.dist_attr.reduced(), "pipeline"))
        for result, leaf in links
        if leaf.grad is not None
    ]


def _divisors(weights: Sequence[float], count: int) -> list[float]:
    given = np.asarray(weights)
    is_numbers = given.shape == (count,) and given.dtype.kind in "iuf"
    if not is_numbers or not (np.isfinite(given).all() and given.min() >= 0 and given.any()):
        raise ArgumentError(
            f"weights are {count} finite numbers, one for each micro-batch, not negative and not all 0; "
            f"but got {weights!r}"
        )
    total = math.fsum(given)
    return [total / weight if weight else math.inf for weight in given.tolist()]
