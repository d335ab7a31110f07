"""Work that needs no copy, and not every branch of a Concat: rolls, strided operands, and gathers side by side."""

import numpy as np
import pytest

from onnxgpu.inspection import inspect
from tests.support.graphs import check, model_of, node, random
from tests.support.plans import plan_for

HALF = np.float16


def embeddings(widths, free=None):
    feeds = {"ids": np.random.default_rng(0).integers(-20, 20, (300, len(widths)))}
    constants, nodes = {}, []
    for i, width in enumerate(widths):
        constants |= {f"table{i}": random(20, width, seed=i, dtype=HALF), f"field{i}": np.array(i)}
        nodes += [node("Gather", f"ids field{i}", f"ids{i}", axis=1), node("Gather", f"table{i} ids{i}", f"rows{i}")]
    nodes.append(node("Concat", " ".join(f"rows{i}" for i in range(len(widths))), "y", axis=1))
    return model_of(nodes, feeds, constants, free=free), feeds


@pytest.mark.parametrize(("widths", "has_pieces"), [((16, 48, 24), True), ((16, 2, 14), False)])
def test_each_wide_part_of_a_concat_has_blocks_of_its_own(device, widths, has_pieces):
    (launch,) = plan_for(*embeddings(widths), "sm_90a").launches
    assert ("in 3 pieces" in launch.detail) == has_pieces
    check(*embeddings(widths), device)
    check(*embeddings(widths, {"ids": ["rows", 3]}), device, dynamic=["ids"])


def _rolled(x, y, axis, shift):
    constants = {
        f"{y}_{name}": np.array([value]) for name, value in {"0": 0, "cut": -shift, "end": 999, "axis": axis}.items()
    }
    return [
        node("Slice", f"{x} {y}_cut {y}_end {y}_axis", f"{y}_last"),
        node("Slice", f"{x} {y}_0 {y}_cut {y}_axis", f"{y}_first"),
        node("Concat", f"{y}_last {y}_first", y, axis=axis),
    ], constants


def test_rolls_are_views(device):
    (down, first), (across, second) = _rolled("x", "a", 1, 3), _rolled("a", "b", 2, -2)
    feeds = {"x": random(2, 7, 9, 16)}
    model = model_of([*down, *across, node("Softmax", "b", "y")], feeds, first | second)
    assert [x.kernel for x in inspect(model, feeds).plan.launches] == ["reduce"]
    check(model, feeds, device)


def heads_times_positions(columns):
    """The batch axis of the product is a sequence and a head, which no one stride steps through."""
    feeds = {"x": random(2, 70, 3, 32, dtype=HALF), "w": random(6, columns, 32, dtype=HALF)}
    nodes = [node("Transpose", "x", "t", perm=[0, 2, 1, 3]), node("Reshape", "t shape", "a")]
    nodes += [node("Transpose", "w", "b", perm=[0, 2, 1]), node("MatMul", "a b", "y")]
    return model_of(nodes, feeds, {"shape": np.array([6, 70, 32])}), feeds


def test_a_small_product_takes_the_back_end_that_needs_no_copy(device, hopper):
    kernels = [[x.kernel.family for x in plan_for(*heads_times_positions(n), "sm_90a").launches] for n in (24, 2048)]
    assert kernels == [["mma"], ["map", "wgmma"]]
    check(*heads_times_positions(24), device)


def deformable_attention(points, reduction="ReduceSum", axis=3):
    """Each query weights its samples of two feature maps. `points` says how many it takes of each."""
    feeds, nodes = {"weights": random(2, 1, 30, sum(points))}, []
    for level, count in enumerate(points):
        feeds |= {f"map{level}": random(2, 8, 9 - level, 7), f"grid{level}": random(2, 30, count, 2, seed=level)}
        nodes.append(node("GridSample", f"map{level} grid{level}", f"samples{level}"))
    nodes += [node("Concat", "samples0 samples1", "stack", axis=3), node("Mul", "stack weights", "terms")]
    return model_of([*nodes, node(reduction, "terms axis", "y")], feeds, {"axis": np.array([axis])}), feeds


@pytest.mark.parametrize(
    ("case", "columns"),
    [(((4, 4),), 4), (((1, 1),), None), (((3, 3), "ReduceMax"), 3), (((3, 5),), 8), (((4, 4), "ReduceSum", 2), 30)],
    ids=str,
)
def test_a_reduction_across_equal_parts_computes_them_itself(device, case, columns):
    launches = plan_for(*deformable_attention(*case), "sm_90a").launches
    assert f"rows of {columns}," in launches[-1].detail if columns else [x.kernel.family for x in launches] == ["map"]
    check(*deformable_attention(*case), device)
