"""The overrides against the node tests of the installed onnx package."""

import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from onnxgpu.validation.reference import evaluate
from onnxgpu.validation.reference.control_flow import CONTROL_FLOW
from onnxgpu.validation.reference.registry import OVERRIDES

OPERATORS = sorted(
    {*CONTROL_FLOW, *(op_type for domain, op_type in OVERRIDES if not domain and onnx.defs.has(op_type))}
)
RELEASE = ".".join(onnx.__version__.split(".")[:2])
WITHOUT_NODE_TESTS = {"MaxRoiPool", "Optional", *["GlobalLpPool"] * (RELEASE == "1.23")}

WRONG = {
    # These align the corners of an output of fractional length.
    "1.23": {f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")},
    # This counts what ceil_mode adds beyond the padding. onnxruntime and onnx 1.23 agree with us.
    "1.24": {"test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"},
}.get(RELEASE, set())


@pytest.fixture(scope="module")
def cases():
    with warnings.catch_warnings(action="ignore"):
        return [case for case in load_model_tests(kind="node") if "_expanded" not in case.name]


def frozen(value):
    """Read-only, so that an operator that writes into its input fails."""
    if isinstance(value, onnx.TensorProto):
        value = onnx.numpy_helper.to_array(value)
    if isinstance(value, np.ndarray | np.generic):
        value = np.array(value)
        value.flags.writeable = False
    return value


def tensors(values):
    """Sequences are spliced in, because onnx's comparison fails on a scalar inside one."""
    return [frozen(tensor) for value in values for tensor in (value if isinstance(value, list) else [value])]


def passes(case):
    for inputs, expected in case.data_sets:
        feeds = {info.name: frozen(value) for info, value in zip(case.model.graph.input, inputs, strict=True)}
        actual = evaluate(case.model, feeds).outputs.values()
        try:
            Runner.assert_similar_outputs(tensors(expected), tensors(actual), case.rtol, case.atol)
        except AssertionError:
            return False
    return True


@pytest.mark.parametrize("op_type", [op_type for op_type in OPERATORS if op_type not in WITHOUT_NODE_TESTS])
def test_node_cases(cases, op_type):
    own = [case for case in cases if any(node.op_type == op_type for node in case.model.graph.node)]
    assert own
    assert {case.name for case in own if not passes(case)} == WRONG & {case.name for case in own}
