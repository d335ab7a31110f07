"""A session's side of planning ahead: it tells the background of its runs, and takes segments from the cache."""

from __future__ import annotations

import os
import time
import weakref
from collections.abc import Mapping, Sequence

from onnxgpu import cache
from onnxgpu.devices.toolchain.compilers import Compiler
from onnxgpu.errors import UsageError
from onnxgpu.ir.traverse import Evaluator, Values
from onnxgpu.loader.graph import Model, Node, all_nodes
from onnxgpu.lookahead.catalogue import GENERAL
from onnxgpu.lookahead.courier import Courier, Run, log
from onnxgpu.lookahead.ranges import Ranges, declares_free_sizes
from onnxgpu.ops.dispatch import support
from onnxgpu.plan.data import Segment
from onnxgpu.planner import store
from onnxgpu.planner.lowering.feed import Feed
from onnxgpu.planner.planner import Planner
from onnxgpu.support.interpreter import has_interpreter

POLL_SECONDS = 0.01


def is_wanted(choice: bool | None) -> bool:
    """Whether to plan ahead: as the caller has chosen, or else as the environment says."""
    setting = os.environ.get("ONNXGPU_PLAN_AHEAD") or "1"
    if setting not in ("0", "1"):
        raise UsageError(f"ONNXGPU_PLAN_AHEAD is {setting!r}; choose 0 or 1")
    return setting == "1" if choice is None else bool(choice)


def _may_be_a_call(node: Node) -> bool:
    return node.op_type in ("Loop", "Scan") or "Sequence" in node.op_type or support(node) == "host"


class Lookahead:
    """Has plans for other sizes made in the background. That work ends with `close`, with this object, or at exit."""

    def __init__(self, planner: Planner, compiler: Compiler) -> None:
        self._graph, self._courier = planner.graph, Courier(planner, compiler)
        self.close = weakref.finalize(self, self._courier.close)

    @classmethod
    def attach(cls, model: Model, planner: Planner, compiler: Compiler) -> Lookahead | None:
        """Gives a new planner a lookahead, if its model has free sizes, and plans that can go through the cache."""
        if model.bundle or not declares_free_sizes(model.graph) or not has_interpreter():
            return None
        if planner.store is None and not store.may_be_stored(model.graph):
            return None
        planner.lookahead = lookahead = cls(planner, compiler)
        return lookahead

    @property
    def is_open(self) -> bool:
        return self._courier.is_open

    @property
    def plans_whole_runs(self) -> bool:
        return self.is_open and not any(map(_may_be_a_call, all_nodes(self._graph)))

    def free_symbols(self, feeds: Mapping[str, Feed]) -> frozenset[str]:
        ranges = Ranges(self._graph, feeds)
        return ranges.symbols_of(ranges.dimensions)

    def expect(
        self,
        situation: str,
        feeds: Mapping[str, Feed],
        free: frozenset[str],
        path: Sequence[Segment],
        values: Values,
        reasons: Sequence[str],
        is_deferred: bool,
    ) -> None:
        self._courier.post(Run(situation, feeds, free, path, values, reasons, is_deferred))

    def take(
        self, situation: str, is_general: bool, path: Sequence[Segment], values: Values, known: Sequence[Segment]
    ) -> tuple[Segment, frozenset[str]] | None:
        try:
            return self._take(situation + GENERAL * is_general, path, values, known)
        except Exception:  # the session then plans for itself
            log.debug("a plan that was made ahead cannot be used", exc_info=True)
            return None

    def _take(
        self, situation: str, path: Sequence[Segment], values: Values, known: Sequence[Segment]
    ) -> tuple[Segment, frozenset[str]] | None:
        catalogue, headings = self._courier.catalogue(), self._courier.headings
        if path and path[-1] not in headings:
            return None
        place, evaluate = (situation, headings[path[-1]].name if path else ""), Evaluator(values)
        taken = {headings[x].name for x in known if x in headings}
        candidates = [x for x in catalogue.read().headings if (x.situation, x.previous) == place]
        for heading in sorted(candidates, key=lambda x: len(x.free)):  # the fewer symbols, the quicker its kernels
            is_admitted = heading.name not in taken and all(map(evaluate, heading.guards))
            if is_admitted and (contents := cache.read(heading.name)) is not None:
                headings[segment := catalogue.unpack(contents)] = heading
                return segment, heading.read_inputs
        return None

    def wait(self, timeout: float | None) -> bool:
        """Waits until the background has nothing left to do for the runs so far. Returns false if time ran out."""
        deadline = None if timeout is None else time.monotonic() + timeout
        while self._courier.is_busy:
            if deadline is not None and time.monotonic() >= deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True
