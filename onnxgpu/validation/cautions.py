"""What a reader should know beside the verdict: comparisons that prove little, and where NaN and infinity begin."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from onnxgpu.feeds import named_tensors
from onnxgpu.loader import Graph
from onnxgpu.validation import kinds
from onnxgpu.validation.comparison import as_numbers, is_continuous
from onnxgpu.validation.report import NonFinite
from onnxgpu.validation.subjects import is_numeric_tensor

_ABOUT_ZERO = 1e-3


def empty_comparisons(wanted: Mapping[str, Any]) -> Iterator[str]:
    for name, array in named_tensors(wanted):
        if not is_numeric_tensor(array):
            continue
        values = as_numbers(array)
        if not values.size:
            state = "has no elements"
        elif not np.isfinite(values).any():
            state = "is all NaN" if np.isnan(values).all() else "has no finite element"
        elif np.abs(values).max() < _ABOUT_ZERO and (is_continuous(array) or values.size > 1):
            state = "is all about zero"
        else:
            continue
        yield f"output {name!r} {state}, so comparing it proves little; give a realistic --input, or use --per-node"


def random_numbers(graph: Graph) -> Iterator[str]:
    if node := next((node for node in graph.nodes if kinds.draws_random_numbers(node, graph)), None):
        yield f"{node} draws random numbers, which no reference can repeat; the numbers themselves are not checked"


def non_finite_kind(value: Any) -> str | None:
    if not is_numeric_tensor(value) or not is_continuous(value) or np.isfinite(value).all():
        return None
    return "NaN" if np.isnan(value).any() else "infinity"


def origin_of_non_finite(graph: Graph, output: str, values: Mapping[str, Any], in_reference: bool) -> NonFinite:
    """Follows it back from an output, so that an infinity which does no harm, as in a mask, is not blamed."""
    makers = {name: (position, node) for position, node in enumerate(graph.nodes) for name in kinds.writes(node)}
    name = output
    while name in makers:
        node = makers[name][1]
        suspects = {x: kind for x in kinds.reads(node) if (kind := non_finite_kind(values.get(x)))}
        # An infinity among the weights or inputs is meant, and the NaN that comes of it is the news.
        suspects = {x: kind for x, kind in suspects.items() if x in makers or kind == non_finite_kind(values[name])}
        if not suspects:
            return NonFinite(node.name, node.op_type, name, non_finite_kind(values[name]) or "", in_reference)
        name = min(suspects, key=lambda x: (suspects[x] != "NaN", makers[x][0] if x in makers else -1))
    return NonFinite(None, None, name, non_finite_kind(values[name]) or "", in_reference)
