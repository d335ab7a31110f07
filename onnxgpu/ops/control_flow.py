"""Branches and loops. A loop that is neither unrolled nor run in parallel is a call that replays its body's plan."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

import numpy as np

from onnxgpu.errors import ModelError, UnsupportedError
from onnxgpu.ir import build, views
from onnxgpu.ir.dtypes import BOOL, INT64
from onnxgpu.ir.sizes import Dim
from onnxgpu.ir.tensor import Constant, Tensor
from onnxgpu.loader import Graph, ValueInfo
from onnxgpu.ops.context import Held, Strings, Value, axis_of, integers, moved, tensor_of, tracer, truth
from onnxgpu.ops.items import Items
from onnxgpu.ops.parallel_loops import in_parallel
from onnxgpu.ops.registry import op
from onnxgpu.ops.sequences import joined
from onnxgpu.plan.data import Body

MOST_BATCH_ROWS = 4096  # of a Scan of opset 8, whose rows are planned one by one
MOST_UNROLLED_ITERATIONS = 16
MOST_UNROLLED_NODES = 512


@op("Identity", any_value=True)
def identity(x: Value) -> Value:
    return x


@op("If", any_value=True)
def if_(condition: Value, *, then_branch: Graph, else_branch: Graph) -> tuple[Value, ...]:
    """Lowers only the branch that is taken. A guard sends the other case to a plan of its own."""
    return tuple(tracer().subgraph(then_branch if truth(tensor_of(condition)) else else_branch, ()))


def _unrolls(body: Graph, count: Dim | None) -> bool:
    """Whether to unroll a loop. One with subgraphs never is, or nesting would multiply the copies and branches."""
    if not isinstance(count, int) or not 0 < count <= MOST_UNROLLED_ITERATIONS:
        return False
    is_flat = not any(node.subgraphs for node in body.nodes)
    return is_flat and count * len(body.nodes) <= MOST_UNROLLED_NODES


def _check_arity(body: Graph, inputs: int, least_outputs: int) -> None:
    if len(body.inputs) != inputs or len(body.outputs) < least_outputs:
        raise ModelError(
            f"its body has {len(body.inputs)} inputs and {len(body.outputs)} outputs, "
            f"and needs {inputs} and at least {least_outputs}"
        )


def _loop_as_call(
    body: Graph, operands: Sequence[Value], first_inputs: Sequence[Value], count: int, counter: str | None = None
) -> tuple[Value, ...]:
    """Lowers a loop to a call. `first_inputs` are like the body's inputs in the first iteration, where known."""
    outer = {name: tracer().value(name) for name in tracer().node.captures}
    # Constants stay constants, so that the body's plan folds and packs its weights.
    constants = {
        name: x.primitive.array
        for name, x in outer.items()
        if isinstance(x, Tensor) and isinstance(x.primitive, Constant)
    }
    captured = {name: x for name, x in outer.items() if name not in constants}
    inputs = (*body.inputs, *(ValueInfo(name, None, None, "") for name in captured))
    free_axes = tuple(
        (info.name, axis)
        for info, x in zip(inputs, (*first_inputs, *captured.values()), strict=True)
        if isinstance(x, Tensor)
        for axis, size in enumerate(x.shape)
        if not isinstance(size, int)
    )
    graph = dataclasses.replace(body, inputs=inputs, constants=constants | body.constants)
    closed = Body(graph, tuple(captured), tuple(constants), free_axes, counter)
    return tracer().call([*operands, *captured.values()], count, body=closed)


def _stacked(steps: Sequence[Sequence[Value]]) -> list[Value]:
    return [joined(column, 0, is_new_axis=True) for column in zip(*steps, strict=True)]


def _scalar_shape(info: ValueInfo) -> tuple[int, ...]:
    """Returns the shape of the iteration counter or the condition, which some exporters declare as a vector."""
    return (1,) * len(info.shape or ())


@op("Loop", any_value=True)
def loop(limit: Value = None, condition: Value = None, *initial: Value, body: Graph) -> tuple[Value, ...]:
    _check_arity(body, 2 + len(initial), 1 + len(initial))
    for operand in (limit, condition):
        if operand is not None and tensor_of(operand).size != 1:
            raise ModelError("its trip count and its condition must have one element each")
    if (all_at_once := in_parallel(limit, condition, initial, body)) is not None:
        return all_at_once
    counter, proceeds = body.inputs[:2]
    true = np.ones(_scalar_shape(proceeds), BOOL.numpy)  # whenever the body runs
    known = limit.elements if isinstance(limit, Tensor) else None
    count = known[0].attr if known and known[0].is_const else None
    if _unrolls(body, count) and (condition is None or truth(tensor_of(condition))):
        state, steps = list(initial), []
        for iteration in range(count or 0):
            number = build.literal([iteration], INT64, _scalar_shape(counter))
            going, *results = tracer().subgraph(body, [number, build.constant(true), *state])
            state = results[: len(state)]
            steps.append(results[len(state) :])
            if iteration + 1 != count and not truth(tensor_of(going)):
                break
        return (*state, *_stacked(steps))
    body = dataclasses.replace(
        body, inputs=(counter, *body.inputs[2:]), constants=body.constants | {proceeds.name: true}
    )
    return _loop_as_call(body, [limit, condition, *initial], [None, *initial], len(body.outputs) - 1, counter.name)


def _row(x: Tensor, position: int) -> Tensor:
    return build.generate(x.shape[1:], lambda *at: x[(position, *at)])


def _reversed_if(x: Tensor, is_backward: int) -> Tensor:
    return views.slice_axis(x, 0, x.shape[0] - 1, x.shape[0], -1) if is_backward else x


def _one_each(values: Sequence[int], count: int, name: str) -> Sequence[int]:
    if values and len(values) != count:
        raise ModelError(f"its {name} has {len(values)} entries, and needs {count}")
    return values or [0] * count


def _scan_first_axis(initial: Sequence[Value], scanned: Sequence[Value], body: Graph) -> tuple[Value, ...]:
    length, *others = (tensor_of(x).shape[0] for x in scanned)
    if any(other != length for other in others):
        raise ModelError(f"the inputs that it scans must be equally long, not {[length, *others]}")

    def rows(position: int) -> list[Value]:
        return [moved(x, functools.partial(_row, position=position)) for x in scanned]

    if not _unrolls(body, length):
        return _loop_as_call(body, [*initial, *scanned], [*initial, *rows(0)], len(body.outputs))
    state, steps = list(initial), []
    for position in range(length):
        results = tracer().subgraph(body, [*state, *rows(position)])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return (*state, *_stacked(steps))


def _count_states(inputs: Sequence[Value], body: Graph, num_scan_inputs: int) -> int:
    if not 1 <= num_scan_inputs <= len(inputs):
        raise ModelError(f"num_scan_inputs is {num_scan_inputs}, and it has {len(inputs)} inputs")
    _check_arity(body, len(inputs), len(inputs) - num_scan_inputs)
    return len(inputs) - num_scan_inputs


@op("Scan", since=9, any_value=True)
def scan(
    *inputs: Value,
    body: Graph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> tuple[Value, ...]:
    def to_front(x: Value, axis: int, is_backward: int) -> Value:
        return moved(x, lambda x: _reversed_if(_move_axis(x, axis, 0), is_backward))

    def from_front(x: Value, axis: int, is_backward: int) -> Value:
        return moved(x, lambda x: _move_axis(_reversed_if(x, is_backward), 0, axis))

    states = _count_states(inputs, body, num_scan_inputs)
    axes = _one_each(scan_input_axes, num_scan_inputs, "scan_input_axes")
    directions = _one_each(scan_input_directions, num_scan_inputs, "scan_input_directions")
    results = _scan_first_axis(inputs[:states], list(map(to_front, inputs[states:], axes, directions)), body)
    axes = _one_each(scan_output_axes, len(results) - states, "scan_output_axes")
    directions = _one_each(scan_output_directions, len(results) - states, "scan_output_directions")
    return (*results[:states], *map(from_front, results[states:], axes, directions))


def _move_axis(x: Tensor, source: int, destination: int) -> Tensor:
    source, destination = axis_of(source, x.rank), axis_of(destination, x.rank)
    return x if source == destination else views.move_axis(x, source, destination)


@op("Scan", any_value=True)
def batched_scan(
    lengths: Value, *inputs: Value, body: Graph, num_scan_inputs: int, directions: Sequence[int] = ()
) -> tuple[Value, ...]:
    """Lowers the Scan of opset 8, in which every input has a batch axis, and each of its rows a length."""
    states = _count_states(inputs, body, num_scan_inputs)
    if any(tensor_of(x).rank < 1 + (position >= states) for position, x in enumerate(inputs)):
        raise ModelError("its inputs need a batch axis, and those that it scans a sequence axis too")
    batch, longest = tensor_of(inputs[-1]).shape[:2]
    if batch > MOST_BATCH_ROWS:
        raise UnsupportedError(f"its batch of {batch} is too large for opset 8; convert the model to opset 9 or later")
    counts: Sequence[Dim] = [longest] * int(batch) if lengths is None else integers(tensor_of(lengths))
    if any(tensor_of(x).shape[0] != len(counts) for x in inputs):
        raise ModelError("its inputs and sequence_lens must have one batch size")
    if any(not 0 <= count <= longest for count in counts):
        raise ModelError(f"its sequence_lens {list(counts)} do not lie between 0 and {longest}")

    def padded(x: Tensor) -> Tensor:
        return build.generate((longest, *x.shape[1:]), lambda *at: views.padded_load(x, at))

    def scan_row(row: int, count: Dim) -> list[Value]:
        def trimmed(x: Value, is_backward: int) -> Value:
            return moved(x, lambda x: _reversed_if(views.slice_axis(x, 0, 0, count), is_backward))

        own = [moved(x, lambda x: _row(x, row)) for x in inputs]
        scanned = list(map(trimmed, own[states:], _one_each(directions, num_scan_inputs, "directions")))
        results = _scan_first_axis(own[:states], scanned, body)
        return [*results[:states], *(moved(x, padded) for x in results[states:])]

    if not counts:  # a row of no steps tells the results' types and shapes
        return tuple(moved(x, lambda x: build.full((0, *x.shape), 0, x.dtype)) for x in scan_row(0, 0))
    return tuple(_stacked([scan_row(*row) for row in enumerate(counts)]))


@op("SequenceMap", any_value=True)
def sequence_map(*inputs: Value, body: Graph) -> tuple[Value, ...]:
    _check_arity(body, len(inputs), 1)
    if isinstance(inputs[0], Tensor | Strings):
        raise ModelError("its first input must be a sequence")
    lengths = {len(x) for x in inputs if isinstance(x, Items)}
    if any(isinstance(x, Held) for x in inputs) or len(lengths) != 1 or not _unrolls(body, count := lengths.pop()):
        return _loop_as_call(body, inputs, inputs, len(body.outputs))
    steps = [tracer().subgraph(body, [x[i] if isinstance(x, Items) else x for x in inputs]) for i in range(count)]
    return tuple(Items(moved(x, lambda x: x) for x in column) for column in zip(*steps, strict=True))
