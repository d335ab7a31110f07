"""Subgraphs, and sizes that depend on the data."""

import numpy as np
from onnx import helper

from tests.fuzz.builder import require
from tests.fuzz.steps.common import broadcastable, code, least, partner, step
from tests.support.graphs import node
from tests.support.subgraphs import choice, subgraph, tensor


@step("flow", 2)
def branch(b):
    x = b.pick()
    other = partner(b, x)
    if b.chance(0.5):
        condition = b.fresh([], np.bool_)
    else:
        known = b.pick("f", where=b.exact.__contains__)
        first = b.add("Gather", b.add("Reshape", known, b.constant([-1])), b.constant(0))
        condition = b.add("Less", first, b.constant(0, b.float))
    branches = {}
    for key in ("then_branch", "else_branch"):
        inner, result = (f"{key}_{len(b.nodes)}_{part}" for part in "ab")
        nodes = [
            helper.make_node(b.random.choice(["Add", "Mul", "Max"]), [x, other], [inner]),
            helper.make_node(b.random.choice(["Relu", "Tanh", "Identity"]), [inner], [result]),
        ]
        branches[key] = helper.make_graph(nodes, key, [], [helper.make_tensor_value_info(result, code(b.float), None)])
    b.add("If", condition, **branches)


@step("flow")
def sized_by_data(b):
    x = b.pick("f", range(1, 6))
    axis = b.axis(x)
    found = b.add("NonZero", b.fresh([b.shape(x)[axis]], np.bool_, is_weight=False), is_pooled=False)
    b.add("Gather", x, b.add("Squeeze", found, b.constant([0])), axis=axis)


def _body(b, state, others, inputs, outputs):
    """Makes `{state}_next` from `state` and the others. `inputs` and `outputs` give the types by name."""
    nodes, last = [], state
    for number, other in enumerate(others):
        nodes.append(helper.make_node(b.random.choice(["Add", "Sub", "Max"]), [last, other], [f"{state}_{number}"]))
        last = f"{state}_{number}"
    nodes.append(helper.make_node(b.random.choice(["Tanh", "Sigmoid", "Neg"]), [last], [f"{state}_next"]))
    nodes.append(helper.make_node("Identity", [b.random.choice([state, last, f"{state}_next"])], [f"{state}_row"]))
    declared = [
        [
            helper.make_tensor_value_info(name, code(dtype), None if dtype is b.float else [])
            for name, dtype in x.items()
        ]
        for x in (inputs, outputs)
    ]
    return helper.make_graph(nodes, state, *declared)


@step("flow", 2)
def loop(b):
    x, state = b.pick(where=lambda name: b.dtype(name) == b.float), f"state{len(b.nodes)}"
    trips = b.fresh([], np.int64, between=b.random.choice([(1, 3), (1, 12)]))
    inputs = {f"{state}_trip": np.int64, f"{state}_goes": np.bool_, state: b.float}
    outputs = {f"{state}_goes": np.bool_, f"{state}_next": b.float, f"{state}_row": b.float}
    body = _body(b, state, [b.fresh(broadcastable(b, b.shape(x))), x], inputs, outputs)
    b.add("Loop", trips, b.constant(True, np.bool_), x, body=body, outputs=2)


def _rows_without_padding(b, x, name):
    """The steps by which an inner loop lists the positions of a bag whose ids are not 0, and its rows are gathered."""
    ids = b.fresh(b.shape(x)[:1], np.int64, between=(0, 2))
    trip, goes, at, listed, is_kept, more, same, now, after, goes_on = (f"{name}_inner{i}" for i in range(10))
    inner = [
        node("Gather", f"{ids} {at}", f"{name}_id"),
        node("Greater", f"{name}_id {b.constant(0)}", is_kept),
        choice(is_kept, now, [node("Concat", f"{listed} {at}", more, axis=0)], [node("Identity", listed, same)]),
        node("Add", f"{at} {b.constant(1)}", after),
        node("Less", f"{after} {name}_end", goes_on),
    ]
    inputs = {trip: tensor(np.int64, ()), goes: tensor(np.bool_, [1]), at: tensor(np.int64), listed: tensor(np.int64)}
    body = subgraph(inner, inputs, f"{goes_on} {after} {now}")
    return [
        ("Less", [f"{name}_first", f"{name}_end"], "begins", {}),
        ("Loop", ["", f"{name}_begins", f"{name}_first", b.constant([])], "stopped kept", {"body": body}),
        ("Gather", [x, f"{name}_kept"], "rows", {}),
    ]


@step("flow")
def embedding_bags(b):
    """A loop whose iterations each reduce some rows. The bounds may be negative, reversed or, in a Slice, too large."""
    x, name, count = b.pick("f", range(1, 5)), f"bag{len(b.nodes)}", b.size()
    is_padded = b.chance(0.4)
    reach = least(b.shape(x)[0]) + (not is_padded)
    starts, ends = (b.fresh([count, 1], np.int64, between=(-reach, reach)) for _ in range(2))
    sliced = [("Slice", [x, f"{name}_first", f"{name}_end"], "rows", {})]
    reduction = b.random.choice(["ReduceSum", "ReduceSum", "ReduceMean", "ReduceMax"])
    steps = [
        ("Gather", [starts, f"{name}_trip"], "first", {}),
        ("Gather", [ends, f"{name}_trip"], "end", {}),
        *(_rows_without_padding(b, x, name) if is_padded else sliced),
        ("Mul", [f"{name}_rows", b.fresh(broadcastable(b, b.shape(x)[1:]), b.dtype(x))], "scaled", {}),
        (reduction, [f"{name}_scaled", b.constant([0])], "total", {"keepdims": b.random.randint(0, 1)}),
        ("Max", [f"{name}_total", b.constant(-4, b.dtype(x))], "finite", {}),
    ]
    nodes = [
        helper.make_node(op, inputs, [f"{name}_{y}" for y in outputs.split()], **rest)
        for op, inputs, outputs, rest in steps
    ]
    trip, goes, result = (
        helper.make_tensor_value_info(f"{name}_{part}", code(dtype), shape)
        for part, dtype, shape in (("trip", np.int64, []), ("goes", np.bool_, []), ("finite", b.dtype(x), None))
    )
    trips = b.add("Squeeze", b.sizes([count]), is_pooled=False)
    b.add("Loop", trips, b.constant(True, np.bool_), body=helper.make_graph(nodes, name, [trip, goes], [goes, result]))


@step("flow")
def scan(b):
    x, state = b.pick("f", range(1, 6), where=lambda name: b.dtype(name) == b.float), f"state{len(b.nodes)}"
    axis = b.axis(x) % len(b.shape(x))
    require(least(b.shape(x)[axis]) <= 40)
    start = b.fresh([size for at, size in enumerate(b.shape(x)) if at != axis])
    inputs, outputs = (dict.fromkeys(x, b.float) for x in ([state, f"{state}_in"], [f"{state}_next", f"{state}_row"]))
    body, backwards = _body(b, state, [f"{state}_in"], inputs, outputs), [b.random.randint(0, 1)]
    options = {"scan_input_axes": [axis], "scan_input_directions": backwards, "scan_output_axes": [b.axis(x)]}
    b.add("Scan", start, x, body=body, num_scan_inputs=1, outputs=2, **options)
