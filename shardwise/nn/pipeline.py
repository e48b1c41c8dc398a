"""Pipeline parallelism: stages on their own meshes, on a one-forward-one-backward schedule."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from shardwise.errors import ArgumentError, DTypeError
from shardwise.layout import ProcessMesh
from shardwise.nn.parallel import on_mesh
from shardwise.ops.elementwise.ufuncs import add_n
from shardwise.runtime.moves import moved
from shardwise.runtime.tensor import DistTensor


class Pipeline:
    """Stages in order, each a mesh and a function from one tensor to one tensor on that mesh.

    A tensor goes on to the next mesh with the shards that it has on mesh dims of the same names.
    """

    def __init__(self, stages: Sequence[tuple[ProcessMesh, Callable[[Any], DistTensor]]]) -> None:
        if not stages or not all(isinstance(s, tuple) and isinstance(s[0], ProcessMesh) for s in stages):
            raise ArgumentError("a Pipeline takes a list of one or more (mesh, function) pairs")
        self.stages = list(stages)

    def __call__(self, x: Any) -> DistTensor:
        """One input through all stages."""
        for stage in range(len(self.stages)):
            x = self._run(stage, self._sent(x, stage))
        return x

    def backward(
        self, inputs: Sequence[Any], targets: Sequence[Any], loss: Callable[[DistTensor, Any], DistTensor]
    ) -> DistTensor:
        """The mean of `loss(output, target)` over micro-batches, whose gradient is added to each `.grad`.

        A stage with k others after it keeps the activations of at most 2k + 1 micro-batches.
        """
        count, last = len(inputs), len(self.stages) - 1
        if not count or len(targets) != count:
            raise ArgumentError(
                f"got {count} inputs and {len(targets)} targets; give one for each micro-batch"
            )
        received = {(0, batch): self._sent(x, 0) for batch, x in enumerate(inputs)}
        outputs: dict[tuple[int, int], DistTensor] = {}
        gradients: dict[tuple[int, int], DistTensor | None] = {}
        losses = []
        for forwards, backwards in schedule(len(self.stages), count):
            # All computing comes before all sending, so that no stage waits for another to start.
            for stage, batch in forwards:
                result = self._run(stage, received[stage, batch])
                if stage == last:
                    result = loss(result, self._sent(targets[batch], last)) / count
                    losses.append(result.detach())
                outputs[stage, batch] = result
            for stage, batch in backwards:
                result, gradient = outputs.pop((stage, batch)), gradients.pop((stage, batch), None)
                if stage == last or gradient is not None:
                    result.backward(gradient)
            for stage, batch in forwards:
                if stage < last:
                    sent = self._sent(outputs[stage, batch].detach(), stage + 1).detach()
                    sent.requires_grad = outputs[stage, batch].requires_grad
                    received[stage + 1, batch] = sent
            for stage, batch in backwards:
                x = received.pop((stage, batch))
                if stage and x.grad is not None:
                    layout = outputs[stage - 1, batch].dist_attr.reduced()
                    gradients[stage - 1, batch] = moved(x.grad, layout, "pipeline")
        return add_n(losses)

    def _run(self, stage: int, x: Any) -> DistTensor:
        result = self.stages[stage][1](x)
        if not isinstance(result, DistTensor):
            raise DTypeError(f"pipeline stage {stage} returned a {type(result).__name__}, not one DistTensor")
        return result

    def _sent(self, x: Any, stage: int) -> Any:
        if not isinstance(x, DistTensor):
            return x
        return moved(x, on_mesh(x.dist_attr, self.stages[stage][0]), "pipeline")


Jobs = list[tuple[int, int]]


def schedule(stages: int, batches: int) -> list[tuple[Jobs, Jobs]]:
    """For each tick, the (stage, micro-batch) pairs that run forward, and those that then run backward.

    Once the pipeline is full, every stage does one of each in a tick, so all reach the exchange together.
    """
    ticks: list[tuple[Jobs, Jobs]] = [([], []) for _ in range(batches + 2 * (stages - 1))]
    for stage in range(stages):
        for batch in range(batches):
            ticks[stage + batch][0].append((stage, batch))
            ticks[2 * (stages - 1) - stage + batch][1].append((stage, batch))
    return ticks
