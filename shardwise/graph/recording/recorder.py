"""The interpreter that puts ops off. A cut runs what is pending as one optimized program."""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

from shardwise.comm.attempts import Origin, merged, sending
from shardwise.comm.log import active_logs, made_at, user_source
from shardwise.comm.settings import settings
from shardwise.comm.timeline import recordings
from shardwise.comm.world import rank
from shardwise.graph.passes.fusion import MOST_STRUCTURES
from shardwise.graph.recording.agreement import agreed_results
from shardwise.graph.recording.segment import Build, Prefix
from shardwise.layout import TensorSpec
from shardwise.runtime.call import FLOAT_ERRORS, Call, float_errors
from shardwise.runtime.interpreter import EAGER, Interpreter
from shardwise.runtime.mode import mode
from shardwise.runtime.storage import NOT_YET, Pending, Storage
from shardwise.runtime.tensor import DistTensor

# Past this many values, a segment ends where its first op comes again, so that a loop repeats one program.
PENDING_VALUES = 4096
# The caller's arrays are copied, because it may change them before the ops run.
PENDING_BYTES = 64 * 1024**2
KEPT_OPS = 2**16
_LISTED_PARTS = 256


class Cache:
    """The sequences that one function has recorded."""

    def __init__(self) -> None:
        self.root = Prefix()
        self.ops = 0
        self.loops: set[tuple[str, ...]] = set()
        """The structures of those that it has run."""


class Segment:
    """What is pending. `memory` has a place for each value, and holds the inputs."""

    __slots__ = (
        "copied",
        "first",
        "group",
        "memory",
        "origin",
        "parameters",
        "recorder",
        "results",
        "sources",
    )

    def __init__(self, recorder: Recorder) -> None:
        self.recorder: Recorder | None = recorder
        self.memory: list[Any] = []
        self.results: list[ref[Pending]] = []
        self.parameters: list[int] = []
        self.sources: list[str] | None = [] if active_logs or recordings or settings.strict else None
        self.first: Call | None = None
        self.group: tuple[int, ...] = ()
        """The ranks that all its transfers are among."""
        self.origin: Origin | None = None
        """Of all that its transfers move."""
        self.copied = 0


class Recorder(Interpreter):
    """For one call of a compiled function. Other threads run eagerly, but may ask for a pending value."""

    def __init__(self, cache: Cache) -> None:
        self.cache = cache
        self.has_built = False
        self.parts: dict[Any, int] = {}
        """How often each program has run, and each (Call, line) that ran at once."""
        self._lock = threading.RLock()
        self._draw_logs = mode.draw_logs
        self._apart: tuple[tuple[int, ...], ...] = ()
        """Groups whose ranks recorded different ops. Until the call ends, their transfers run at once."""
        self._start()

    def _start(self) -> None:
        if self.cache.ops > KEPT_OPS:
            self.cache.root, self.cache.ops = Prefix(), 0
        self._segment, self._prefix = Segment(self), self.cache.root
        self._errstate: Any = NOT_YET
        self._recomputing = 0

    def run(self, call: Call, operands: Sequence[Any], blocks: list[Any], donate: Sequence[int]) -> Any:
        if call.is_per_rank and self.has_values:
            # Each rank has other such ops, and their recordings must stay alike.
            return EAGER.run(call, operands, blocks, donate)
        with self._lock:
            if (
                call.may_refuse
                or (call.cost and call.group != self._segment.group)
                or len(self._segment.memory) > PENDING_VALUES
                or FLOAT_ERRORS.get(None) is not self._errstate
                or len(self._draw_logs) != self._recomputing
            ) and not self._admits(call, blocks):
                return self._run_now(call, operands, blocks, donate)
            return self._record(call, operands, blocks)

    def _record(self, call: Call, operands: Sequence[Any], blocks: list[Any]) -> Any:
        segment = self._segment
        memory = segment.memory
        key: list[Any] = [call]
        for block in blocks:
            if type(block) is Pending and block.segment is segment:
                key.append(block.place)
            elif type(operand := operands[len(key) - 1]) is not DistTensor:
                key.append(~len(memory))
                memory.append(block)
            elif type(block) is not Pending and isinstance(block, Storage):
                # That may take ops of its own, and so a cut.
                blocks[len(key) - 1] = (resolved := DistTensor(block.resolve(operand), operand._spec))._block
                others = [*operands[: len(key) - 1], resolved, *operands[len(key) :]]
                return self.run(call, others, blocks, ())
            else:
                block = blocks[len(key) - 1] = self._adopt(operand)
                key.append(block.place)
        key.append(len(memory))
        self._prefix = self._prefix.longer.get(step := tuple(key)) or self._grown(step, call)
        if segment.sources is not None:
            segment.sources.append(user_source())
        if call.transfers:
            segment.origin = merged(segment.origin, sending.get())
            for index, _ in call.moved_operands:
                blocks[index] = self._pending()
        if call.has_one_output:
            return self._pending()
        return [self._pending() for _ in call.outputs]

    def _pending(self) -> Pending:
        pending = Pending()
        pending.segment = segment = self._segment
        pending.block, pending.place = NOT_YET, len(segment.memory)
        segment.memory.append(None)
        segment.results.append(ref(pending))
        return pending

    def _grown(self, key: Any, call: Call | None) -> Prefix:
        if call is not None and self.has_values:
            call.bind()
        self.cache.ops += 1
        prefix = self._prefix.longer[key] = Prefix(self._prefix, key, user_source())
        return prefix

    def _admits(self, call: Call, blocks: list[Any]) -> bool:
        """Whether the call can be put off. Cuts first if it cannot join what is pending."""
        errors, raises = float_errors()
        if call.may_raise or raises or (call.cost and call.group in self._apart):
            return False
        if call.safe_ints and any(type(block) is int and block not in call.safe_ints for block in blocks):
            return False
        segment = self._segment
        if (call.cost and segment.group not in ((), call.group)) or (
            len(segment.memory) > PENDING_VALUES
            and (len(segment.memory) > 2 * PENDING_VALUES or (segment.first or call).digest == call.digest)
        ):
            self.cut()
            return self._admits(call, blocks)
        if call.cost:
            segment.group = call.group
        self._note_modes(errors, call)
        return True

    def _note_modes(self, errors: Any, call: Call) -> None:
        if FLOAT_ERRORS.get(None) is not self._errstate or len(self._draw_logs) != self._recomputing:
            self._errstate, self._recomputing = FLOAT_ERRORS.get(None), len(self._draw_logs)
            modes = (errors, self._recomputing > 0)
            self._prefix = self._prefix.longer.get(modes) or self._grown(modes, None)
            self._segment.first = self._segment.first or call

    def _run_now(self, call: Call, operands: Sequence[Any], blocks: list[Any], donate: Sequence[int]) -> Any:
        blocks.clear()
        self.cut()
        if call.cost and not (call.may_raise or call.group in self._apart):
            # Another rank may have put this op off, since it has other numbers or modes.
            self._agree(call.group, 0, (), 0)
        self._note_part((call, user_source()))
        blocks += [operand._block if type(operand) is DistTensor else operand for operand in operands]
        return EAGER.run(call, operands, blocks, donate)

    def _adopt(self, tensor: DistTensor) -> Pending:
        """Make the tensor's block an input. The tensor then holds a Pending, which its copies share."""
        pending, segment = tensor._block, self._segment
        if type(pending) is not Pending:
            pending = tensor._block = Pending.of(pending)
        elif pending.segment is segment:
            return pending
        elif pending.segment is not None and pending.segment.recorder is not None:
            # It is another thread's.
            pending = tensor._block = Pending.of(pending.computed())
        block = pending.computed()
        pending.segment, pending.place = segment, len(segment.memory)
        segment.memory.append(block)
        if tensor._slot is not None and tensor._slot.entry is None:
            segment.parameters.append(pending.place)
        return pending

    def share(self, tensor: DistTensor) -> Any:
        if type(tensor._block) is Pending and tensor._block.segment is self._segment:
            return tensor._block
        if tensor._spec.attr.mesh.is_own and self.has_values:
            return EAGER.share(tensor)
        if type(tensor._block) is not Pending and isinstance(tensor._block, Storage):
            return tensor._block.resolve(tensor)
        with self._lock:
            return self._adopt(tensor)

    def constant(self, spec: TensorSpec, make: Callable[[bool], Any]) -> Any:
        if not spec.mesh.is_own:
            self._count_copy(spec)
        return make(True) if rank() in spec.mesh else None

    def _count_copy(self, spec: TensorSpec) -> None:
        if self._segment.copied > PENDING_BYTES:
            self.cut()
        self._segment.copied += spec.nbytes // spec.mesh.count(spec.attr.sharded_dims)

    def cut(self) -> None:
        with self._lock:
            segment, prefix = self._segment, self._prefix
            self._start()
            token = sending.set(segment.origin)
            try:
                if segment.first is not None:
                    parameters = tuple(segment.parameters)
                    if prefix.builds is None:
                        prefix.builds = {}
                    if parameters not in prefix.builds:
                        may_fuse = len(self.cache.loops) < MOST_STRUCTURES
                        prefix.builds[parameters] = Build(prefix, parameters, may_fuse)
                    alive = [pending for result in segment.results if (pending := result()) is not None]
                    self._execute(segment, prefix.builds[parameters], alive)
            finally:
                sending.reset(token)
                _close(segment)

    def abandon(self) -> None:
        """What is pending is lost."""
        _close(self._segment)

    def _execute(self, segment: Segment, build: Build, alive: list[Pending]) -> None:
        memory, size = segment.memory, len(segment.memory)
        live = mine = tuple([pending.place for pending in alive])
        is_agreed: bool | None = False
        if segment.group and rank() in segment.group:
            token = made_at.set(_first_transfer_line(build, segment.sources))
            try:
                agreed = self._agree(segment.group, build.digest, mine, size)
            finally:
                made_at.reset(token)
            live, is_agreed = (mine, None) if agreed is None else (agreed, True)
        executor, is_new = build.executor(live, size, is_agreed)
        if is_new:
            self.has_built = True
            self.cache.loops.update(node.structure for node in executor.program.nodes if node.call.members)
        self._note_part(executor.program)
        executor.run(memory, float_errors()[0], segment.sources)
        outputs = executor.outputs
        if live is not mine:
            outputs = [outputs[live.index(place)] for place in mine]
        for pending, place in zip(alive, outputs, strict=True):
            pending.block = memory[place]

    def _agree(self, group: tuple[int, ...], digest: int, live: tuple[int, ...], size: int) -> Any:
        agreed = agreed_results(group, digest, live, size) if rank() in group else live
        if agreed is None:
            self._apart += (group,)
        return agreed

    def _note_part(self, part: Any) -> None:
        if part in self.parts or len(self.parts) < _LISTED_PARTS:
            self.parts[part] = self.parts.get(part, 0) + 1


def _close(segment: Segment) -> None:
    segment.recorder = None
    segment.memory.clear()
    segment.results.clear()


def _first_transfer_line(build: Build, sources: list[str] | None) -> str:
    context = build.first_transfer
    return sources[context.position] if sources else context.source
