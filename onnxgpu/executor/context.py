"""The execution context, which walks a Plan: it picks each segment by its guards, and plans those that are missing."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Container, Mapping, Sequence

import numpy as np

from onnxgpu.devices.memory.span import Memory
from onnxgpu.devices.queue import CommandQueue
from onnxgpu.errors import Error, TerminatedError, UsageError
from onnxgpu.executor import calls
from onnxgpu.executor.buffer_plan import Slot
from onnxgpu.executor.engine import Engine
from onnxgpu.executor.operands import Operands
from onnxgpu.executor.outputs import Outputs
from onnxgpu.executor.steps import Step, StepFinder
from onnxgpu.executor.values import RunValue
from onnxgpu.executor.workspace import Workspace
from onnxgpu.ir.expr import Number
from onnxgpu.plan.data import Body, Call, Segment, value_name
from onnxgpu.plan.strings import StringTable
from onnxgpu.planner.lowering.lower import RANDOM_STATE
from onnxgpu.planner.planner import Planner, StartsGeneralError

_GENERATOR: Slot = ("input", RANDOM_STATE)


class ExecutionContext:
    """The buffers, graphs and staging memory in which one thread at a time runs an engine's model.

    A loop's body runs in a context of its own, on the same queue. A specialised context, which a binding has, takes
    plans for exactly its sizes. The device must be current.
    """

    takes_general_plan = False  # a binding would stay on it, and a bundle needs a run's own

    def __init__(
        self, engine: Engine, queue: CommandQueue, is_specialised: bool, planner: Planner | None = None
    ) -> None:
        self.engine, self.queue, self.planner = engine, queue, planner or engine.planner
        self.workspace = Workspace(engine, queue)
        self.operands = Operands(self.workspace, StringTable(self.planner.strings.permanent))
        self.copier, self._finder = self.operands.copier, StepFinder(self.workspace)
        self.steps: list[Step] = []  # of the latest run, if it ended
        self.values: dict[str, Number] = {}  # of the latest run's symbols
        self.bodies: dict[str, ExecutionContext] = {}  # of loops, by node
        self.runs = 0
        self._is_specialised, self._launches = is_specialised, 0
        self._terminate: Callable[[], bool] | None = None
        self._candidates: Sequence[Segment] = ()  # among which the latest step was chosen
        self._read_inputs = 0  # how many the planner had asked for when `values` was filled

    def context_of(self, node: str, body: Body) -> ExecutionContext:
        """The context in which a node's body runs."""
        planner = self.planner.planner_of(node, body)
        if node not in self.bodies:
            self.bodies[node] = ExecutionContext(self.engine, self.queue, False, planner)
        self.bodies[node].planner = planner  # a body's planners differ in numbers only, so they can share buffers
        self.bodies[node]._terminate = self._terminate
        return self.bodies[node]

    def free_buffers(self) -> None:
        """Frees the buffers and graphs, of the bodies too. Another run would make them anew."""
        for body in self.bodies.values():
            body.free_buffers()
        self.workspace.clear()
        self.operands.clear()
        self._finder.forget()
        self.steps = []

    def close(self) -> None:
        """Waits for its work, and frees all that it holds, in whatever state it is."""
        self.queue.close()
        self.free_buffers()

    def feed(
        self,
        values: Mapping[str, RunValue],
        *,
        in_place: bool = False,
        keep_others: bool = False,
        hidden: Container[str] = (),
    ) -> None:
        """Copies inputs to the device. With `in_place`, dense and aligned device arrays are used without a copy.

        Planning never sees the values of `hidden` inputs, so their plan is the same whichever side they come from.
        """
        self.operands.feed(values, in_place, keep_others, hidden)

    def run(self) -> None:
        """Enqueues the whole model, waiting only at graph breaks."""
        launches_before, self.steps = self.queue.launches, []
        try:
            self.steps = self._run_segments(self.takes_general_plan)
        except Error:
            self.queue.finish()  # an index out of range, if there was one, is the likelier cause
            raise
        except BaseException:
            with contextlib.suppress(Error):
                self.queue.synchronize()  # kernels may be reading the caller's arrays
            raise
        self._note_run(self.queue.launches - launches_before)

    def _run_segments(self, may_be_general: bool) -> list[Step]:
        steps, planner = self._start_path(), self.planner
        has_lacked_a_plan = False
        while not _is_whole(steps):
            if (step := self._next_step(steps)) is not None:
                self._execute(step, steps)
                continue
            has_lacked_a_plan = True
            with self.queue.stalled(), planner.lock:
                if self._next_step(steps) is not None:  # another thread has planned it meanwhile
                    continue
                if planner.recall(self.operands.feeds, self._is_specialised, _segments(steps), self.values):
                    continue
                is_wanted = may_be_general and planner.may_defer
                if not (is_wanted and (planner.starts_general or self._next_general_step([]))):
                    try:
                        self._plan(steps)
                    except StartsGeneralError:
                        self.engine.statistics.plans -= 1
                    continue
            return self._run_general(_segments(steps)) or self._run_segments(may_be_general=False)
        if has_lacked_a_plan and not self._is_specialised:
            planner.look_ahead(self.operands.feeds, _segments(steps), self.values)
        return steps

    def _start_path(self) -> list[Step]:
        """Begins a run, or begins it again: only its last segment changes what a run starts from."""
        self.operands.start_run()
        self._read_inputs = len(self.planner.history.read_inputs)
        self.values = self.planner.symbols(self.operands.feeds)
        return []

    def _run_general(self, abandoned: list[Segment]) -> list[Step] | None:
        """Runs the general plan, unless that lacks a segment too, and has the run's own made in the background."""
        steps, planner, has_planned = self._start_path(), self.planner, False
        while not _is_whole(steps):
            if (step := self._next_general_step(steps)) is not None:
                self._execute(step, steps)
                continue
            if not planner.starts_general:
                return None
            with self.queue.stalled(), planner.lock:
                if self._next_step(steps, is_general=True) is None:
                    self._plan(steps, is_general=True)
                    has_planned = True
        self._candidates = ()  # or a decoder's next steps would be forecast on this plan, and never leave it
        planner.defer(self.operands.feeds, abandoned, _segments(steps), self.values, is_typical=has_planned)
        return steps

    def _next_general_step(self, steps: list[Step]) -> Step | None:
        if (step := self._next_step(steps, is_general=True)) is not None:
            return step
        with self.planner.lock:
            self.planner.recall_general(self.operands.feeds, _segments(steps), self.values)
        return self._next_step(steps, is_general=True)

    def _next_step(self, steps: list[Step], is_general: bool = False) -> Step | None:
        planner, operands = self.planner, self.operands
        if steps:
            self._candidates = tuple(steps[-1].instance.segment.successors)
        elif is_general:
            self._candidates = tuple(planner.general_segments(operands.feeds))
        else:
            self._candidates = tuple(planner.first_segments(operands.feeds, self._is_specialised))
        # Plans that are newer than the run may have guards on more of the inputs' values.
        if self._read_inputs != (count := len(planner.history.read_inputs)):
            self._read_inputs = count
            self.values.update(planner.symbols({**operands.feeds, **operands.results}))
        return self._finder.find(self._candidates, self.values)

    def _plan(self, steps: list[Step], is_general: bool = False) -> None:
        """Plans the rest of the run, and runs it."""
        planner, feeds, path = self.planner, self.operands.feeds, _segments(steps)

        def run_new(segment: Segment) -> None:
            if self.takes_general_plan and not steps:
                planner.start_general_at_a_break(feeds, segment)
            self._candidates = (segment,)
            self._execute(self._finder.prepare(segment, self.values), steps)

        self.engine.statistics.plans += 1
        with self.engine.compiling_while_planning():
            if is_general:
                planner.extend_general(feeds, self.values, path, run_new)
            else:
                planner.extend(feeds, self.values, path, run_new, self._is_specialised, self.operands.results)
                planner.remember(steps[0].instance.segment, feeds, self._is_specialised)

    def replay(self) -> None:
        """Repeats a run of one segment, on inputs that the host has not touched, so there is nothing to decide."""
        self.steps[0].instance.run(self.steps[0].table)
        self._note_run(self._launches)

    @property
    def is_planned_for_inputs(self) -> bool:
        """Whether the latest run was one segment, which inputs that have been written since would choose again."""
        now = self.planner.symbols(self.operands.feeds)
        return len(self.steps) == 1 and self.values.items() <= now.items()

    def _note_run(self, launches: int) -> None:
        self.runs, self._launches = self.runs + 1, launches
        self.engine.statistics.segments, self.engine.statistics.launches = len(self.steps), launches

    def _start_generator(self) -> None:
        """Each context counts its runs from a start of its own, so that no two draw the same random numbers."""
        start = next(self.engine.random_streams) << 40
        self.operands.waiting[_GENERATOR] = np.array([self.engine.seed % 2**64, start % 2**64], np.uint64)

    def _place(self, step: Step, spare: int = 0, awaited: Mapping[Slot, Memory] | None = None) -> None:
        """Allocates the step's memory, if `spare` more bytes fit too. `awaited` stands for what is yet to be lent."""
        operands, workspace = self.operands, self.workspace
        if step.formulas.draws_numbers and _GENERATOR not in workspace.slots:
            self._start_generator()
        lent = {**operands.lent, **awaited} if awaited else operands.lent
        arriving = {slot: array.nbytes for slot, array in operands.waiting.items()}
        step.table = workspace.place(step.instance, step.sizes, step.values, lent, arriving, spare)
        step.generation = None if lent else workspace.generation

    def _launch(self, step: Step) -> None:
        if step.generation != self.workspace.generation:
            self._place(step)
        if self.operands.waiting:
            self.operands.deliver()
        step.instance.run(step.table)

    def _check_termination(self) -> None:
        if self._terminate is not None and self._terminate():
            raise TerminatedError("the run was terminated, as its caller asked")

    def _execute(self, step: Step, steps: list[Step]) -> None:
        self._check_termination()
        steps.append(step)
        self.workspace.longest_run = max(self.workspace.longest_run, len(steps))
        self._launch(step)
        segment = step.instance.segment
        self.queue.launches += len(segment.launches)
        if segment.reads:
            is_known = len(step.known) == len(step.results)
            arrays = step.known.values() if is_known else self.operands.download(step, step.results)
            for (result, _), array in zip(step.results, arrays, strict=True):
                self.values.update((value_name(result.name, i), x) for i, x in enumerate(array.ravel().tolist()))
        elif segment.call is not None:
            self._perform(segment.call, [self.operands.resolve(step, form) for form in segment.forms])

    def _perform(self, call: Call, operands: Sequence[RunValue]) -> None:
        if call.is_host:
            self.engine.host_nodes[call.node.name] = call.node
        body = None if call.body is None else self.context_of(call.node.name, call.body)
        returned = calls.perform(call, operands, self.copier, body)
        results = self.operands.put(dict(zip(call.results, returned, strict=True)))
        self.operands.results.update(results)
        self.values.update(self.planner.history.result_symbols(results))

    @property
    def outputs(self) -> Outputs:
        """The latest run's outputs."""
        if not self.steps:
            raise UsageError("the latest run failed or was interrupted, so there are no outputs; run again")
        return Outputs(self.operands, self.steps[-1])


def _segments(steps: Sequence[Step]) -> list[Segment]:
    return [step.instance.segment for step in steps]


def _is_whole(steps: Sequence[Step]) -> bool:
    return bool(steps) and steps[-1].instance.segment.is_last
