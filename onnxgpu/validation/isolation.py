"""Judges nodes on the reference's inputs. Many run side by side in one model, so it takes one plan and not one each."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from onnxgpu.errors import DeviceError, Error
from onnxgpu.loader import Node
from onnxgpu.validation import kinds
from onnxgpu.validation.harness import Harness
from onnxgpu.validation.judge import Judge
from onnxgpu.validation.report import NodeCheck
from onnxgpu.validation.steps import Steps
from onnxgpu.validation.subjects import excerpt

_BATCH_BYTES = 1 << 29
_BATCH_NODES = 1000


def check_nodes(
    steps: Steps, nodes: Sequence[Node], harness: Harness, rtol: float | None = None, atol: float | None = None
) -> Iterator[NodeCheck]:
    """In order, and a batch at a time, so that a caller who wants the first fault can stop there."""
    limit = min(_BATCH_BYTES, (harness.options.get("memory_limit") or 2 * _BATCH_BYTES) // 2)
    for batch in _batches(steps, nodes, limit):
        skipped = {node.name: reason for node in batch if (reason := _obstacle(steps, node))}
        got = _run_apart(steps, batch, harness, skipped)
        for node in batch:
            if node.name in skipped:
                yield NodeCheck(node.name, node.op_type, (), skipped[node.name])
                continue
            names = steps.tensors(kinds.writes(node))
            judge = Judge(steps.excerpt([node], names), harness.precision, rtol, atol)
            comparisons = judge.compare(got, {name: steps.values[name] for name in names})
            yield NodeCheck(node.name, node.op_type, tuple(comparisons))


def _obstacle(steps: Steps, node: Node) -> str | None:
    if kinds.draws_random_numbers(node, steps.graph):
        return "it draws random numbers"
    if not steps.tensors(kinds.writes(node)):
        return "it yields no tensor of numbers, and is judged with the nodes that read it"
    return None


def _batches(steps: Steps, nodes: Sequence[Node], limit: int) -> Iterator[list[Node]]:
    batch: list[Node] = []
    total = 0
    for node in nodes:
        nbytes = sum(steps.values[name].nbytes for name in steps.tensors(kinds.reads(node) + kinds.writes(node)))
        if batch and (total + nbytes > limit or len(batch) == _BATCH_NODES):
            yield batch
            batch, total = [], 0
        batch.append(node)
        total += nbytes
    if batch:
        yield batch


def _run_apart(steps: Steps, batch: Sequence[Node], harness: Harness, skipped: dict[str, str]) -> dict[str, Any]:
    """The nodes' own results. One that cannot run alone is added to `skipped`."""
    while nodes := [node for node in batch if node.name not in skipped]:
        # With its results under other names, a node's readers get the reference's values as inputs.
        everyone = steps.with_makers_of_containers(nodes)
        own = {name: f"{name}\x1fown" for node in everyone for name in steps.tensors(kinds.writes(node))}
        apart = [replace(node, outputs=tuple(own.get(name, name) for name in node.outputs)) for node in everyone]
        subject = excerpt(apart, own.values(), steps.values, steps.constants)
        try:
            outputs = replace(harness, replays=False).run(subject).outputs
        except Error as error:
            culprit = next((x for x in nodes if any(y.name == error.node for y in x.with_inner_nodes())), None)
            if culprit is None or isinstance(error, DeviceError):
                raise
            skipped[culprit.name] = f"it cannot run alone: {error}"
        else:
            return {name: outputs[renamed] for name, renamed in own.items()}
    return {}
