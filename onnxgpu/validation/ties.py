"""Outputs that may rightly differ: after a near-tie between floats, and after random numbers.

The reference runs again, taking over the device's values wherever a result can jump. That leaves only continuous
stretches, each of which must match, and jumps whose operands are the same on both sides.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxgpu.loader import Node
from onnxgpu.validation import kinds
from onnxgpu.validation.comparison import EXACT, Comparison, compare, is_continuous
from onnxgpu.validation.harness import Harness
from onnxgpu.validation.isolation import check_nodes
from onnxgpu.validation.judge import Judge, is_loose
from onnxgpu.validation.steps import Steps
from onnxgpu.validation.subjects import Subject, excerpt

_SPREAD_BETWEEN_RUNS = 2


def excused(
    subject: Subject, got: Mapping[str, Any], comparisons: Sequence[Comparison], harness: Harness
) -> list[Comparison]:
    """The comparisons again, with those passed that a near-tie or a random number fully explains."""
    graph = subject.model.graph
    doubted = [x.name for x in comparisons if (not x.passed or is_loose(x)) and x.name in got]
    nodes = kinds.upstream_of(graph.nodes, doubted)
    random = [node for node in nodes if kinds.draws_random_numbers(node, graph)]
    jumping = [node for node in nodes if kinds.jumps(node)]
    if not random and not jumping:
        return list(comparisons)

    steps = Steps(subject, harness.reference)
    operands = {name: node for node in reversed(jumping) for name in _computed_floats(steps, node)}
    drawn = steps.tensors(name for node in random for name in kinds.writes(node))
    if not operands and not drawn:
        return list(comparisons)
    fetched = harness.run(subject, fetch=[*operands, *drawn]).outputs
    taken_over = {name: fetched[name] for name in (*operands, *drawn)}
    tied = [node for node in jumping if _falls_differently(steps, node, taken_over, harness)]
    if not tied and not drawn:
        return list(comparisons)

    own = {name: f"{name}\x1fown" for name in taken_over}
    rewired = [replace(x, outputs=tuple(own.get(name, name) for name in x.outputs)) for x in nodes if x not in random]
    stretches = {own[name]: fetched[name] for name in operands if name not in drawn}
    following = excerpt(rewired, [*stretches, *doubted], subject.feeds | taken_over, subject.constants)
    judge, wanted = Judge(following, harness.precision), following.evaluated(harness.reference).outputs
    if not all(x.passed for x in judge.compare(stretches, {name: wanted[name] for name in stretches})):
        return list(comparisons)
    if not all(check.passed for check in check_nodes(steps, tied[:1], harness)):
        return list(comparisons)

    def matches(outputs: Mapping[str, Any], name: str) -> bool:
        return all(x.passed for x in judge.compare(outputs, {name: wanted[name]}))

    def is_explained(x: Comparison) -> bool:
        if matches(got, x.name):
            return True
        # Fetching changes fusion, and with it which ties fall. A run that is proven right then shows their effect.
        if not is_loose(x) or x.passing_rtol is None or not matches(fetched, x.name):
            return False
        proven = compare(x.name, fetched[x.name], steps.values[x.name], EXACT)
        return x.relative_l2_error <= _SPREAD_BETWEEN_RUNS * proven.relative_l2_error

    def settled(x: Comparison) -> Comparison:
        cause = _cause(kinds.upstream_of(nodes, [x.name]), random, tied) if x.name in doubted else None
        return replace(x, passed=True, excuse=cause) if cause and is_explained(x) else x

    return [settled(x) for x in comparisons]


def _computed_floats(steps: Steps, node: Node) -> list[str]:
    names = steps.tensors(name for name in kinds.reads(node) if steps.maker(name))
    return [name for name in names if is_continuous(steps.values[name])]


def _falls_differently(steps: Steps, node: Node, taken_over: Mapping[str, Any], harness: Harness) -> bool:
    if taken_over.keys().isdisjoint(kinds.reads(node)):
        return False
    if any(np.shape(taken_over[x]) != np.shape(steps.values[x]) for x in kinds.reads(node) if x in taken_over):
        return False  # an earlier jump has changed a size
    again = excerpt([node], kinds.writes(node), steps.values | dict(taken_over), {}).evaluated(harness.reference)
    return not all(np.array_equal(value, steps.values[name]) for name, value in again.outputs.items())


def _cause(upstream: Sequence[Node], random: Sequence[Node], tied: Sequence[Node]) -> str | None:
    for node in upstream:
        if node in random:
            return f"{node} draws random numbers; with the device's, the reference agrees"
    for node in upstream:
        if node in tied:
            return f"a near-tie in floats falls the other way at {node}, which is right on the reference's inputs"
    return None
