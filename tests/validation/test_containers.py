"""Models whose values are not all tensors of numbers."""

import numpy as np
import pytest
from onnx import parser

from onnxgpu.validation import validate
from tests.validation.planting import plant_in_operator

X = np.arange(6, dtype=np.float32).reshape(2, 3) - 2
MODELS = {
    "sequence": (
        "(float[2,3] x) => (seq(float[]) s, float[] y)"
        "{ t = Tanh(x) s = SequenceConstruct(x, t) y = ConcatFromSequence<axis = 0>(s) }",
        {"x": X},
    ),
    "sequence input": (
        "(seq(float[]) s) => (float[] y) { zero = Constant<value_int = 0>() c = SequenceAt(s, zero) y = Tanh(c) }",
        {"s": [X, X]},
    ),
    "strings": (
        "(string[2] a, float[2,3] x) => (string[] s, float[] y) { s = StringConcat(a, a) y = Tanh(x) }",
        {"a": np.array(["", "é"]), "x": X},
    ),
    "empty optional": (
        "(optional(float[2,3]) o, float[2,3] x) => (bool h, float[] y) { h = OptionalHasElement(o) y = Tanh(x) }",
        {"x": X},
    ),
    "classifier": (
        "(float[2,3] x) => (seq(map(string, float[])) y)"
        '{ t = Tanh(x) y = ai.onnx.ml.ZipMap<classlabels_strings = ["c", "a", "b"]>(t) }',
        {"x": X},
    ),
    "map input": (
        "(map(string, float[]) m) => (float[] y)"
        '{ x = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(m) y = Tanh(x) }',
        {"m": {"b": 2.0}},
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_it_passes_until_a_node_is_wrong(monkeypatch, tmp_path, device, name):
    graph, feeds = MODELS[name]
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3]> g {graph}')
    assert validate(model, feeds, device=device, per_node=True).passed
    plant_in_operator(monkeypatch, "Tanh", lambda tanh, x: x)
    assert validate(model, feeds, device=device, reproducer=tmp_path).fault.op_type == "Tanh"
