"""What a launch moves and computes, worked out from the Plan."""

from __future__ import annotations

import re

from onnxgpu.ir.traverse import Evaluator
from onnxgpu.plan.data import FaultSite, Launch

# The wgmma tier spells out its instruction, and kernels on mma.sync name their operands' type for a template.
_TENSOR_CORE_OPERAND = re.compile(r"wgmma\.mma_async[\w.]*\.[fs]32\.(\w+)|  using (?:A|Element) = (\w+);")
_ARITHMETIC = {
    **dict.fromkeys(("tf32", "float"), "tf32"),
    **dict.fromkeys(("f16", "bf16", "float16", "bfloat16"), "fp16"),
    **dict.fromkeys(("s8", "u8", "int8", "uint8"), "int8"),
    **dict.fromkeys(("e4m3", "e5m2"), "int8"),  # which wgmma multiplies at the same rate
}


def bytes_moved(launch: Launch, evaluate: Evaluator) -> int:
    """Returns the bytes that a launch reads and writes, counting each once.

    A table that is gathered from counts for no more than the launch writes.
    """
    shares = dict(launch.shares)
    sizes = {x: min(map(evaluate.integer, (x.nbytes, shares.get(x, x.nbytes)))) for x in launch.buffers}
    if launch.flops is None and any(isinstance(argument, FaultSite) for argument in launch.arguments):
        written = sum(sizes[buffer] for buffer in launch.written)
        return sum(min(size, written) if buffer.kind == "constant" else size for buffer, size in sizes.items())
    return sum(sizes.values())


def arithmetic_of(launch: Launch) -> str | None:
    """Returns which of the device's rates applies to the launch's FLOPs."""
    if launch.flops is None:
        return None
    if match := _TENSOR_CORE_OPERAND.search(launch.kernel.source):
        return _ARITHMETIC.get(match[1] or match[2])
    return "fp64" if "using Accumulator = double;" in launch.kernel.source else "fp32"
