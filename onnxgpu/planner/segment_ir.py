"""One segment on its way through the passes."""

from __future__ import annotations

from collections.abc import Mapping

from onnxgpu.codegen.direct.kernel import DirectConv
from onnxgpu.codegen.group import CodegenContext, Storage, Store
from onnxgpu.ir.sizes import Assumptions
from onnxgpu.ir.tensor import Tensor
from onnxgpu.plan.options import Options
from onnxgpu.planner.schedule.fuse import Group, fuse
from onnxgpu.planner.schedule.inline import Stage, inline
from onnxgpu.planner.schedule.layout import Alias, ConstantKey, Destination
from onnxgpu.planner.segment_graph import SegmentGraph


class SegmentIR:
    """The IR starts as `graph`. Scheduling fills in `stages`, `groups`, `aliases` and `storages`, in that order."""

    def __init__(
        self,
        destinations: Mapping[Tensor, Destination],
        in_memory: Mapping[Tensor, Storage],
        options: Options,
        assumptions: Assumptions,
        constant_key: ConstantKey,
    ) -> None:
        self.destinations, self.in_memory, self.constant_key = dict(destinations), in_memory, constant_key
        self.donors = {x: place.donor for x, place in destinations.items() if place.donor is not None}
        self.options, self.assumptions = options, assumptions
        self.graph = SegmentGraph(list(destinations), in_memory)
        self.stages: list[Stage] = []
        self.groups: list[Group] = []
        self.aliases: dict[Tensor, Alias] = {}
        self.storages: dict[Tensor, Storage] = {}
        self.direct: dict[Group, DirectConv] = {}  # the generators of the convolutions that are no implicit GEMMs
        self.rivals: dict[Group, DirectConv] = {}  # of those that tuning times in both forms
        self.context = CodegenContext(options, assumptions, self.storages)
        self.remarks: list[str] = []  # optimisations that did not apply, and why

    def inline(self) -> None:
        self.stages, self.expand = inline(self.graph, self.assumptions)

    def fuse(self) -> None:
        self.groups = fuse(self.stages, self.destinations, self.options.allows("fusion"))

    def stores(self, group: Group) -> dict[Tensor, Store]:
        """Returns what a group writes, once it is laid out."""
        return {
            x: Store(storage, storage.offset(member.position), self.context.resolve(member.value))
            for x, member in group.members.items()
            if (storage := self.storages.get(x))
        }
