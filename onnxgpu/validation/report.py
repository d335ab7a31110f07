"""What a validation found, as plain data."""

from dataclasses import dataclass, field

from onnxgpu.validation.comparison import Comparison
from onnxgpu.validation.harness import DeviceInfo


@dataclass(frozen=True)
class NodeCheck:
    """One node, run on the reference's inputs."""

    name: str
    op_type: str
    outputs: tuple[Comparison, ...]
    skipped: str | None = None  # why it could not be judged

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs)


@dataclass(frozen=True)
class Fault:
    """The first node that goes wrong."""

    node: str
    op_type: str
    output: Comparison
    nodes: tuple[str, ...]  # the fewest nodes found to go wrong together; `node` alone for a wrong kernel
    only_with: tuple[str, ...] = ()  # optimisations, "cuda_graph" or "replay": without any one of them, it is right


@dataclass(frozen=True)
class NonFinite:
    """Where the NaN or infinity in an output begins."""

    node: str | None  # None for an input or a weight
    op_type: str | None
    value: str
    kind: str  # "NaN" or "infinity"
    in_reference: bool  # the model itself yields it


@dataclass
class Report:
    model: str | None
    device: DeviceInfo
    precision: str
    against: str  # "reference", "onnxruntime" or "expected"
    outputs: list[Comparison]
    overrides: dict[str, str] = field(default_factory=dict)  # the reference's corrections that ran, and why
    nodes: list[NodeCheck] | None = None  # if every node was checked
    fault: Fault | None = None
    non_finite: NonFinite | None = None
    explanation: str | None = None  # of a mismatch for which no node is to blame
    warnings: list[str] = field(default_factory=list)
    reproducer: str | None = None

    @property
    def passed(self) -> bool:
        return all(output.passed for output in self.outputs) and all(node.passed for node in self.nodes or ())
