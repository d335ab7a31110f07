"""The list of passes, the verifier that runs between them, and the IR as text."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from onnxgpu.inspection import inspect
from onnxgpu.ir import views
from onnxgpu.ir.build import generate
from onnxgpu.ir.dtypes import FLOAT16, FLOAT32
from onnxgpu.ir.expr import TRUE, ZERO, index, make, variable
from onnxgpu.ir.printer import print_expressions
from onnxgpu.ir.tensor import Map, Tensor
from onnxgpu.planner import pipeline
from onnxgpu.planner.verifier import InvalidIRError
from tests.support.graphs import model_of, node, random
from tests.support.plans import plan_for

FEEDS = {"x": random(16, 32)}
NODES = [node("MatMul", "x w", "p"), node("Relu", "p", "r"), node("MatMul", "r w", "q"), node("Softmax", "q", "y")]
MODEL = model_of(NODES, FEEDS, {"w": random(32, 32)})


def test_each_pass_has_a_file_of_its_name():
    planner = Path(pipeline.__file__).parent
    files = {path.stem for folder in ("passes", "schedule") for path in (planner / folder).iterdir()}
    assert set(pipeline.PASSES) <= files


def redefining(equal):
    def fault(ir):
        (root,) = ir.graph.roots
        ir.graph.redefine(root, equal(root, ir.graph.definition(root).inputs[0]))

    return fault


def of_value(value):
    return redefining(lambda root, x: Tensor(root.shape, root.dtype, Map(value(root, x), is_kept=True)))


def change_storage(**changes):
    def fault(ir):
        (root,) = ir.graph.roots
        ir.storages[root] = dataclasses.replace(ir.storages[root], **changes)

    return fault


FAULTS = {
    "of another shape": ("long_scans", redefining(lambda root, x: views.slice_axis(x, 0, 0, 1))),
    "is given values of": ("long_scans", redefining(lambda root, x: views.cast(x, FLOAT16))),
    "which no loop binds": ("tiers", of_value(lambda root, x: x[variable("stray", index(4)), 0])),
    "load of the wrong rank": ("tiers", of_value(lambda root, x: make("load", FLOAT32, (TRUE, ZERO), x))),
    "on different types": ("tiers", of_value(lambda root, x: make("add", FLOAT32, (x[0, 0], x[0, 1].cast(FLOAT16))))),
    "read before it is computed": ("attention", redefining(lambda root, x: generate(root.shape, lambda *i: -root[i]))),
    "is read before it is": ("fuse", lambda ir: ir.groups.reverse()),
    "before it is computed": ("inline", lambda ir: ir.stages.pop()),
    "does not list it": ("fuse", lambda ir: ir.groups[-1].inputs.clear()),
    "has no storage": ("layout", lambda ir: ir.storages.popitem()),
    "elements overlap": ("layout", change_storage(strides=(index(31), index(1)))),
    "beyond its buffer": ("layout", change_storage(strides=(index(33), index(1)))),
}


@pytest.mark.parametrize("complaint", FAULTS)
def test_the_verifier_names_the_pass_with_a_planted_fault(monkeypatch, complaint):
    name, fault = FAULTS[complaint]
    monkeypatch.setitem(pipeline.PASSES, name, lambda ir, right=pipeline.PASSES[name]: (right(ir), fault(ir)))
    with pytest.raises(InvalidIRError, match=f"after the pass '{name}', .*{complaint}"):
        plan_for(MODEL, FEEDS, "sm_80")


def test_the_verifier_finds_a_product_that_no_kernel_takes(monkeypatch):
    monkeypatch.setitem(pipeline.PASSES, "tiers", lambda ir: None)
    with pytest.raises(InvalidIRError, match=r"MatMul.* has no kernel"):
        plan_for(MODEL, FEEDS, "sm_80")


def test_users_do_not_pay_for_the_verifier(monkeypatch):
    monkeypatch.delenv("ONNXGPU_VERIFY_IR")
    monkeypatch.setattr(pipeline, "Verifier", None)
    assert plan_for(MODEL, FEEDS, "sm_80").launches


def test_there_is_a_text_after_each_pass():
    texts = inspect(MODEL, FEEDS, with_ir=True).plan.ir
    assert [name[6:-4] for name in sorted(texts)] == ["lowering", *pipeline.PASSES]
    by_pass = {name[6:-4]: text for name, text in texts.items()}
    assert "= MatMul(%" in by_pass["projections"] and "= MatMul(%" not in by_pass["tiers"]
    assert "tier=wgmma" in by_pass["tiers"] and "max(sums, 0.0)" in by_pass["fuse"]
    assert "strides [32, 1]" in by_pass["layout"]
    assert inspect(MODEL, FEEDS).plan.ir == {}


def test_names_stay_on_their_line():
    name = "a\n{0}\x1b[2J\u202e é"
    model = model_of([node("Neg", "x", "y", name=name)], FEEDS)
    model.graph.input[0].name = model.graph.node[0].input[0] = name + "x"
    for text in inspect(model, with_ir=True).plan.ir.values():
        assert text.count(r"'a\n{0}\x1b[2J\u202e é") == 2 and text.replace("\n", "").isprintable()


def test_shared_subexpressions_are_written_once():
    x = variable("i", index(9)).cast(FLOAT32)
    for _ in range(60):
        x = x * x
    definitions, (text,) = print_expressions([x - np.float32(2)], str)
    assert (len(definitions), definitions[:2], text) == (
        60,
        ["e0 = cast<float32>(i)", "e1 = e0 * e0"],
        "(e59 * e59) - 2.0",
    )
