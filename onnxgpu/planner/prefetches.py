"""Has each product bring the next one's weights into L2, so that they do not wait for memory when that one starts."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.plan.data import Launch, NextWeights, TensorMap

MOST_BYTES = 10 << 20  # of one launch's weights, which are packed in the order of their use. More would evict others


def _weights_of(launch: Launch) -> NextWeights | None:
    buffers = (x.buffer for x in launch.arguments if isinstance(x, TensorMap) and x.buffer.kind == "constant")
    return next((NextWeights(x, min(x.nbytes.attr // 16 * 16, MOST_BYTES)) for x in buffers), None)


def prefetch_next_weights(launches: Sequence[Launch]) -> None:
    """Fills in the argument of each launch that has one for this. Its source stays the same."""
    following = NextWeights()
    for launch in reversed(launches):
        for each in (launch, *launch.variants):
            each.arguments = tuple(following if isinstance(x, NextWeights) else x for x in each.arguments)
        following = _weights_of(launch) or following
