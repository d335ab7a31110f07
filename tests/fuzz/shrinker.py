"""Cuts a failing sample down until no single step keeps it failing."""

from dataclasses import replace

from tests.fuzz.oracle import Oracle, Undecidable
from tests.fuzz.trial import PLANS, first_failure


def shrink(sample, failure, setting):
    """The smaller sample and its failure, which is of the same kind."""
    plans = tuple(PLANS) if any(f"against the {x} plan" in failure.detail for x in PLANS) else (failure.plan,)
    while True:
        for candidate in _smaller(sample):
            try:
                found = first_failure(Oracle(candidate), setting, plans)
            except Undecidable:
                continue
            if found and found.kind == failure.kind:
                sample, failure = candidate, found
                break
        else:
            return sample, failure


def _smaller(sample):
    nodes, outputs = sample.live_nodes, sample.outputs
    if len(sample.runs) > 1:
        yield replace(sample, runs=sample.runs[:1])
    if len(outputs) > 1:
        yield from (replace(sample, outputs=(name,)) for name in outputs)
        yield from (replace(sample, outputs=tuple(x for x in outputs if x != name)) for name in outputs)
    inner = [node for node in nodes if set(node.output).isdisjoint(outputs)]
    yield from (replace(sample, outputs=(node.output[0],)) for node in inner[len(inner) // 2 :])
    for dropped in reversed(inner):  # its results become inputs
        yield replace(sample, nodes=tuple(node for node in nodes if node is not dropped))
    if sample.precision != "fp32":
        yield replace(sample, precision="fp32")
