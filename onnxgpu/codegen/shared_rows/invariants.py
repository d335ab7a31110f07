"""Finds what is the same at all of a row's positions, so that a kernel computes it once."""

from __future__ import annotations

from collections.abc import Sequence

from onnxgpu.codegen import cpp
from onnxgpu.codegen.group import reads_in
from onnxgpu.codegen.lanes import Lanes
from onnxgpu.codegen.shared_rows.variance import results_in
from onnxgpu.codegen.writer import Block
from onnxgpu.ir.expr import Expr
from onnxgpu.ir.traverse import walk


def row_values(values: Sequence[Expr]) -> list[Expr]:
    """Returns the largest parts of the values that depend on the reductions' results, and on no index or read."""
    others: dict[Expr, None] = {}
    for x in walk(values, lambda x: x.op != "held"):
        if x.op in ("var", "read") or any(arg in others for arg in x.args):
            others[x] = None
    parts = dict.fromkeys((*values, *(arg for x in others for arg in x.args)))
    return [x for x in parts if x not in others and any(leaf.op == "held" for leaf in x.variables)]


def hoist(body: Block, lanes: Lanes, position: Expr, values: Sequence[Expr]) -> None:
    """Computes a row's statistics and parameters once. The compiler would divide and load at each position."""
    moving = walk(values, lambda x: position in x.variables)
    for x in dict.fromkeys(arg for user in moving for arg in user.args if position not in arg.variables):
        is_loaded = any(read not in body.fetched for read in reads_in((x,)))
        if not x.dtype.is_float or not (is_loaded or results_in((x,))):
            continue
        name = body.writer.fresh("of_row")
        body.line(f"{cpp.value_type(x.dtype)} {name}[{lanes.count}];")
        with lanes.loop(body, [x]) as lane:
            lane.line(f"{name}[lane] = {lane.value(x)};")
        body.remember(x, f"{name}[{'lane' if lanes.vary(x) else 0}]")
