"""Shorthand for models with subgraphs, sequences, optionals and strings, and their comparison with the reference."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import onnxgpu
from onnxgpu.validation.reference import evaluate
from tests.support.graphs import assert_same, node


def i64(value):
    return np.array(value, np.int64)


def strings(value):
    return np.array(value, object)


def tensor(dtype=np.float32, shape=None):
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def sequence(dtype=np.float32):
    return helper.make_sequence_type_proto(tensor(dtype))


def map_of(key, dtype=np.float32):
    return helper.make_map_type_proto({int: TensorProto.INT64, str: TensorProto.STRING}[key], tensor(dtype, ()))


def subgraph(nodes, inputs, outputs, **constants):
    """Inputs and outputs are names separated by spaces, or a dict from names to types."""

    def declared(values):
        if isinstance(values, str):
            return list(map(helper.make_empty_tensor_value_info, values.split()))
        return [helper.make_value_info(name, kind) for name, kind in values.items()]

    weights = [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()]
    return helper.make_graph(nodes, "graph", declared(inputs), declared(outputs), weights)


def choice(condition, result, if_true, if_false):
    """An If, each of whose branches gives the result of its last node."""
    then_branch, else_branch = (subgraph(x, "", x[-1].output[0]) for x in (if_true, if_false))
    return node("If", condition, result, then_branch=then_branch, else_branch=else_branch)


def model(nodes, inputs, outputs="y", opset=21, ml=3, **constants):
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", ml)]
    return helper.make_model(subgraph(nodes, inputs, outputs, **constants), opset_imports=opsets, ir_version=10)


def assert_same_value(got, want):
    if want is None:
        assert got is None
    elif isinstance(want, list):
        assert isinstance(got, list)
        for pair in zip(got, want, strict=True):
            assert_same_value(*pair)
    elif isinstance(want, dict):
        assert got.keys() == want.keys()
        np.testing.assert_allclose([got[key] for key in want], list(want.values()), rtol=1e-5)
    else:
        want = np.asarray(want)
        assert_same(got, want.astype(object) if want.dtype.kind == "U" else want)


class Checked(onnxgpu.Session):
    """A session whose `check` compares a run with the reference."""

    def __init__(self, proto, device, **options):
        super().__init__(proto, device=device, precision="fp32", **options)
        self.proto = proto

    def check(self, **feeds):
        outputs = self.run(None, feeds)
        assert_same_value(outputs, list(evaluate(self.proto, feeds).outputs.values()))
        return outputs

    @property
    def work(self):
        """What a warm session no longer adds to."""
        return self.statistics.plans, len(self.device.functions)
