"""Loops that reduce a slice in each iteration, as PyTorch exports EmbeddingBag. ONNX Runtime gives the right values."""

import numpy as np
import pytest

import onnxgpu
from onnxgpu.errors import IndexOutOfRangeError
from onnxgpu.validation import validate
from onnxgpu.validation.reference import evaluate_with_onnxruntime
from tests.ops.lone_node import Fixed, agrees_with_onnxruntime
from tests.support.graphs import assert_same, model_of, node, random
from tests.support.subgraphs import choice, i64, subgraph, tensor

OFFSETS = [0, 3, 3, 10, *range(20, 190, 6), 200]
PADDING = 7
FORMS = ["scanned", "appended", "padded"]
FIRST_INPUTS = {"trip": tensor(np.int64, ()), "goes": tensor(np.bool_, ())}


def scanned(reduction, stride=1):
    """The TorchScript exporter's form: a loop of known length, which gathers each bag's rows."""
    body = [
        node("Gather", "offsets trip", "start"),
        node("Gather", "ends trip", "end"),
        node("Unsqueeze", "start zero", "starts"),
        node("Unsqueeze", "end zero", "stops"),
        node("Slice", "ids starts stops zero stride", "own_ids"),
        node("Gather", "table own_ids", "rows"),
        node("Slice", "weights starts stops zero stride", "own_weights"),
        node("Unsqueeze", "own_weights one", "factors"),
        node("Mul", "rows factors", "scaled"),
        node(reduction, "scaled zero", "total", keepdims=0),
        node("Cast", "true", "goes_on", to=9),
    ]
    return [
        node("Slice", "offsets one far", "ends"),
        node("Size", "ends", "count"),
        node("Loop", "count true", "y", body=subgraph(body, FIRST_INPUTS, "goes_on total", stride=i64([stride]))),
    ]


def appended(reduction, step=1, axis=0):
    """The form of torch.export's: a loop that counts, skips empty bags, ends the last apart, and fills a sequence."""
    to_the_end, to_the_next = [node("Slice", "scaled start length", "a")], [node("Slice", "scaled start end", "b")]
    reduced = [choice("is_last", "own", to_the_end, to_the_next), node(reduction, "own zero", "total")]
    body = [
        node("Reshape", "bag one", "at"),
        node("Add", "at one", "next"),
        node("Add", "next one", "after"),
        node("Slice", "offsets at next", "start"),
        node("Slice", "offsets next after", "end"),
        node("Equal", "start end", "is_empty"),
        node("Equal", "next count", "is_last"),
        choice("is_empty", "row", [node("Identity", "nothing", "zeros")], reduced),
    ]
    return in_a_sequence(body, step, axis)


def padded(reduction, stride=1, begins="Less", entries="at", read="ids"):
    """The same exporter's form with `padding_idx`: an inner loop lists the positions that are not padding."""
    more = [node("Reshape", "position one", "at"), node("Concat", f"listed {entries}", "more", axis=0)]
    inner = [
        node("Gather", "ids position", "id"),
        node("Gather", f"{read} position", "same_id"),
        node("Less", "id first", "is_negative"),
        choice("is_negative", "place", [node("Add", "id fifty", "wrapped")], [node("Identity", "same_id", "plain")]),
        node("Equal", "place padding", "is_padding"),
        node("Not", "is_padding", "counts"),
        choice("counts", "now_listed", more, [node("Identity", "listed", "same")]),
        node("Add", "position stride", "next_position"),
        node("Less", "next_position end", "continues"),
    ]
    inputs = {f"inner_{name}": kind for name, kind in FIRST_INPUTS.items()} | untyped("position listed")
    listing = subgraph(inner, inputs, "continues next_position now_listed", stride=i64(stride))
    reduced = [node("Gather", "scaled positions", "own"), node(reduction, "own zero", "total")]
    body = [
        node("Gather", "offsets bag", "start"),
        node("Gather", "ends bag", "end"),
        node(begins, "start end", "begins"),
        node("Loop", "- begins start no_positions", "stopped positions", body=listing),
        node("Size", "positions", "size"),
        node("Equal", "size first", "is_empty"),
        choice("is_empty", "row", [node("Identity", "nothing", "zeros")], reduced),
    ]
    constants = {"fifty": i64(50), "padding": i64(PADDING), "no_positions": i64([]), "more_ids": np.arange(300)}
    return in_a_sequence(body, **constants)


def in_a_sequence(nodes, step=1, axis=0, **constants):
    body = [
        *nodes,
        node("SequenceInsert", "so_far row", "longer"),
        node("CastLike", "step bag", "same_step"),
        node("Add", "bag same_step", "next_bag"),
        node("Less", "next_bag count", "goes_on"),
    ]
    constants["step"] = np.int32(step)
    return [
        node("Gather", "table ids", "rows"),
        node("Unsqueeze", "weights one", "factors"),
        node("Mul", "rows factors", "scaled"),
        node("Shape", "ids", "length"),
        node("Slice", "offsets one far", "ends"),
        node("Size", "ends", "count"),
        node("SequenceEmpty", "", "none"),
        node(
            "Loop",
            "- true none first",
            "all counted",
            body=subgraph(body, FIRST_INPUTS | untyped("so_far bag"), "goes_on longer next_bag", **constants),
        ),
        node("ConcatFromSequence", "all", "y", axis=axis),
    ]


def untyped(names):
    return {x.name: x.type for x in subgraph([], names, "").input}


def feeds_of(offsets, count=200, dtype=np.float32):
    ids = np.random.default_rng(count).integers(-50, 50, count)
    ids[:3], ids[4::5] = PADDING, PADDING - 50
    return {"ids": ids, "offsets": i64(offsets), "weights": random(count, dtype=dtype)}


def bags(form, mode, width=24, offsets=OFFSETS, dtype=np.float32, outputs="y", free=None, **variation):
    nodes = {"scanned": scanned, "appended": appended, "padded": padded}[form](f"Reduce{mode.title()}", **variation)
    constants = {"table": random(50, width, dtype=dtype), "nothing": np.zeros((1, width), dtype), "true": True}
    constants |= {"zero": i64([0]), "one": i64([1]), "far": i64([2**63 - 1]), "first": i64(0)}
    feeds = feeds_of(offsets, dtype=dtype)
    return model_of(nodes, feeds, constants, outputs, free=free), feeds


def check(session, model, feeds):
    for got, want in zip(
        session.run(None, feeds), evaluate_with_onnxruntime(model, feeds).outputs.values(), strict=True
    ):
        for pair in zip(got, want, strict=True) if isinstance(want, list) else [(got, want)]:
            assert_same(*pair)


def segments(device, model, feeds):
    with onnxgpu.Session(model, device=device, precision="fp32") as session:
        check(session, model, feeds)
        return session.statistics.segments


@pytest.mark.parametrize("mode", ["sum", "mean", "max", "min"])
@pytest.mark.parametrize("form", FORMS)
def test_bags_need_no_graph_break(device, form, mode):
    assert segments(device, *bags(form, mode)) == 1


@pytest.mark.parametrize("offsets", [[0, 200], [0, 0, 200], [0, 50, 100, 150, 200]])
@pytest.mark.parametrize("form", FORMS)
def test_nor_do_a_few_bags(device, form, offsets):
    assert segments(device, *bags(form, "mean", offsets=offsets)) == 1


@pytest.mark.parametrize("width", [1, 5, 300])
@pytest.mark.parametrize("offsets", [[0, 200], [0, 199, 200], range(201), [7, -20, 150, 90, 2**40, -(2**40), 4]])
def test_any_bounds_that_a_slice_takes(device, offsets, width):
    assert segments(device, *bags("scanned", "sum", width, offsets)) == 1


@pytest.mark.parametrize("begins", ["Less", "LessOrEqual", "Greater"])
@pytest.mark.parametrize("offsets", [[0, 5, 5, 200], [7, -20, 150, 90, -200, -1, 0, 199, 4]])
def test_any_positions_that_a_gather_takes(device, offsets, begins):
    assert segments(device, *bags("padded", "mean", offsets=offsets, begins=begins)) == 1


@pytest.mark.parametrize("count", [1, 4, 5, 9])
def test_a_few_positions(device, count):
    model, _ = bags("padded", "max", free={"ids": ["n"], "weights": ["n"], "offsets": ["bags"]})
    with onnxgpu.Session(model, device=device, plan_ahead=False) as session:
        check(session, model, feeds_of([0, count // 2, count], count))


@pytest.mark.parametrize(("offsets", "index"), [([0, 9, 201], 200), ([-201, 9, 200], -201)])
def test_a_position_beyond_the_indices_is_an_error(device, offsets, index):
    model, feeds = bags("padded", "sum", offsets=offsets)
    with onnxgpu.Session(model, device=device) as session, pytest.raises(IndexOutOfRangeError, match=f"index {index}"):
        session.run(None, feeds)


def test_padding_costs_one_more_kernel(device):
    model, feeds = bags("padded", "mean")
    with onnxgpu.Session(model, device=device) as session:
        check(session, model, feeds)
        assert session.statistics.launches <= 3  # the counts, the sums and their quotients


def test_the_gather_and_the_weights_are_in_the_one_kernel(device):
    model, feeds = bags("scanned", "sum", dtype=np.float16)
    feeds["weights"] = np.sign(feeds["weights"])  # so that no product rounds
    with onnxgpu.Session(model, device=device) as session:
        check(session, model, feeds)
        assert session.statistics.launches <= 2  # the sums are narrowed afterwards


def test_the_counter_ends_where_the_loop_would(device):
    assert segments(device, *bags("appended", "sum", outputs="y counted")) == 1


@pytest.mark.parametrize("form", FORMS)
def test_one_plan_serves_any_bags(device, form):
    model, _ = bags(form, "mean", free={"ids": ["n"], "weights": ["n"], "offsets": ["bags"]})
    with onnxgpu.Session(model, device=device, dynamic=["n", "bags"], plan_ahead=False) as session:
        for count, size in (200, 7), (333, 11), (90, 2):
            check(session, model, feeds_of([*range(0, count, size), count], count))
        assert session.statistics.plans == 1


@pytest.mark.parametrize(
    ("form", "variation"),
    [
        ("scanned", {"stride": 2}),
        ("appended", {"step": 2}),
        ("appended", {"axis": 1}),
        ("appended", {"outputs": "all"}),
        ("padded", {"stride": 2}),
        ("padded", {"entries": "at at"}),
        ("padded", {"entries": "at listed"}),
        ("padded", {"read": "more_ids"}),
    ],
    ids=str,
)
def test_other_loops_run_an_iteration_at_a_time(device, form, variation):
    assert segments(device, *bags(form, "sum", offsets=range(0, 201, 10), **variation)) > 1


def test_a_bad_index_is_an_error_only_in_a_bag(device):
    model, feeds = bags("scanned", "sum", offsets=OFFSETS[:-1])
    with onnxgpu.Session(model, device=device) as session:
        feeds["ids"][199] = 50
        check(session, model, feeds)
        feeds["ids"][99] = 51
        with pytest.raises(IndexOutOfRangeError, match="index 51"):
            session.run(None, feeds)


@pytest.mark.parametrize("form", FORMS)
def test_each_node_can_be_validated(device, form):
    assert validate(*bags(form, "mean", offsets=[0, 3, 3, 200]), per_node=True, device=device).passed


def test_the_mean_of_nothing_is_zero(device):
    agrees_with_onnxruntime(device, "ReduceMean", np.ones((0, 3), np.float32), Fixed(i64([0])))
