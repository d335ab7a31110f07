"""Finds the first node that goes wrong: alone if there is one, or else the fewest nodes that go wrong together."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from onnxgpu.loader import Graph, Node
from onnxgpu.plan.options import OPTIMISATIONS
from onnxgpu.validation import kinds
from onnxgpu.validation.comparison import Comparison
from onnxgpu.validation.harness import Harness
from onnxgpu.validation.isolation import check_nodes
from onnxgpu.validation.judge import Judge
from onnxgpu.validation.report import Fault, NodeCheck
from onnxgpu.validation.steps import Steps
from onnxgpu.validation.subjects import Subject, excerpt
from onnxgpu.validation.ties import excused


@dataclass(frozen=True)
class Finding:
    fault: Fault
    subject: Subject  # which shows it


def wrong_alone(steps: Steps, checks: Iterable[NodeCheck], harness: Harness) -> Finding | None:
    check = next((check for check in checks if not check.passed), None)
    if check is None:
        return None
    node = next(node for node in steps.nodes if node.name == check.name)
    if node.op_type == "If" and (inner := diagnose(Steps(_branch_taken(steps, node), harness.reference), harness)):
        return inner
    output = next(output for output in check.outputs if not output.passed)
    subject = steps.excerpt([node], steps.tensors(kinds.writes(node)))
    return Finding(Fault(node.name, node.op_type, output, (node.name,), _needed_to_fail(subject, harness)), subject)


def wrong_together(steps: Steps, harness: Harness) -> Finding | None:
    """Bisects for the shortest start of the model that goes wrong, and then for the shortest end of that.

    Only what crosses the cut is fetched, so everything before it stays fused as it is in the whole model.
    """

    def stretch(start: int, end: int) -> Subject:
        nodes = steps.nodes[start:end]
        later = {*steps.outputs, *(name for node in steps.nodes[end:] for name in kinds.reads(node))}
        return steps.excerpt(nodes, steps.tensors(name for x in nodes for name in kinds.writes(x) if name in later))

    count = len(steps.nodes)
    if not mismatches(stretch(0, count), harness):
        return None
    end = _boundary(count, 0, lambda end: bool(mismatches(stretch(0, end), harness)))
    start = _boundary(0, end, lambda start: bool(mismatches(stretch(start, end), harness)))
    subject = stretch(start, end)
    if not (wrong := mismatches(subject, harness)):
        return None  # it comes and goes
    name = wrong[0].name
    pruned = steps.excerpt(kinds.upstream_of(subject.model.graph.nodes, [name]), [name])
    if still_wrong := mismatches(pruned, harness):
        subject, wrong = pruned, still_wrong
    node = steps.maker(name)
    assert node is not None
    names = tuple(each.name for each in subject.model.graph.nodes)
    return Finding(Fault(node.name, node.op_type, wrong[0], names, _needed_to_fail(subject, harness)), subject)


def diagnose(steps: Steps, harness: Harness) -> Finding | None:
    return wrong_alone(steps, check_nodes(steps, steps.nodes, harness), harness) or wrong_together(steps, harness)


def mismatches(subject: Subject, harness: Harness) -> list[Comparison]:
    if not subject.output_names:
        return []
    got = harness.run(subject).outputs
    comparisons = Judge(subject, harness.precision).compare(got, subject.evaluated(harness.reference).outputs)
    return [x for x in excused(subject, got, comparisons, harness) if not x.passed]


def _boundary(failing: int, passing: int, fails: Callable[[int], bool]) -> int:
    """A position that fails, next to one that passes."""
    while abs(failing - passing) > 1:
        middle = (failing + passing) // 2
        failing, passing = (middle, passing) if fails(middle) else (failing, middle)
    return failing


def _needed_to_fail(subject: Subject, harness: Harness) -> tuple[str, ...]:
    if not mismatches(subject, harness):
        return ()
    return tuple(name for name, without in _variants(harness) if not mismatches(subject, without))


def _variants(harness: Harness) -> Iterator[tuple[str, Harness]]:
    disabled: Sequence[str] = harness.options["disable"]
    for name in OPTIMISATIONS:
        if name not in disabled:
            yield name, harness.with_options(disable=(*disabled, name))
    if harness.options.get("cuda_graph", True):
        yield "cuda_graph", harness.with_options(cuda_graph=False)
    yield "replay", replace(harness, replays=False)


def _branch_taken(steps: Steps, node: Node) -> Subject:
    branch: Graph = node.attributes["then_branch" if steps.values[node.inputs[0]].all() else "else_branch"]
    return excerpt(branch.nodes, (x.name for x in branch.outputs), steps.values, steps.constants | branch.constants)
