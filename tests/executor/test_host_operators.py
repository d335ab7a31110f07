"""Strings, images and maps, mostly against onnxruntime; and what `support` says of a node."""

import io
import json
import sys

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import TensorProto, helper

import onnxgpu
from onnxgpu import loader, ops
from onnxgpu.cli.run import run
from onnxgpu.executor.values import Maps
from tests.support.graphs import node, random
from tests.support.internals import context_of
from tests.support.subgraphs import Checked, assert_same_value, i64, map_of, model, strings, tensor

WORDS = strings([["pear", "", "Äpfel"], ["fig", "pear", "a b  c"]])


def ml(op_type, inputs="x", outputs="y", **attributes):
    return node(op_type, inputs, outputs, domain="ai.onnx.ml", **attributes)


def against_onnxruntime(nodes, x, device, outputs="y", kind=None, **constants):
    onnxruntime = pytest.importorskip("onnxruntime")
    proto = model(nodes, {"x": kind or tensor(x.dtype, x.shape)}, outputs, **constants)
    for output in proto.graph.output:
        output.ClearField("type")
    session = onnxgpu.Session(proto, device=device)
    assert_same_value(
        session.run(None, {"x": x}), onnxruntime.InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    )
    return session


def test_strings_move_and_compare_on_the_device(device):
    nodes = [
        node("Transpose", "x", "t"),
        node("Gather", "t rows", "g"),
        node("Equal", "g fruit", "is_fruit"),
        node("Where", "is_fruit other g", "w"),
        node("Concat", "w t", "y", axis=0),
        node("Shape", "y", "shape"),
    ]
    constants = {"rows": i64([1, 0]), "fruit": strings("pear"), "other": strings(["one", "two"])}
    session = Checked(model(nodes, "x", "y shape is_fruit", **constants), device)
    assert session.check(x=WORDS)[0][:2].tolist() == [["", "two"], ["one", "fig"]]
    assert (session.statistics.segments, session.host_nodes) == (1, [])


def test_a_session_forgets_the_strings_of_earlier_runs(device):
    nodes = [node("StringConcat", "x x", "twice"), node("Equal", "twice known", "y"), node("Transpose", "x", "same")]
    session = onnxgpu.Session(model(nodes, "x", "y same", known=strings("77")), device=device)
    binding = session.bind({"x": ["a", "7"]})
    for number in range(20):
        binding.write({"x": [str(number).encode(), b"7"]})
        binding.run()
        binding.run()
        assert [x.tolist() for x in binding.read()] == [[number == 7, True], [str(number), "7"]]
    assert len(context_of(binding).operands._strings._handles) < 8


NUMBERS = np.float32([[0.1, -2.5, 3], [1e20, np.nan, -np.inf]])
ONE_NODE = {
    "cast to strings": (node("Cast", "x", "y", to=TensorProto.STRING), NUMBERS),
    "cast of integers": (node("Cast", "x", "y", to=TensorProto.STRING), i64([-(2**62) - 1, 0])),
    "cast to floats": (node("Cast", "x", "y", to=TensorProto.FLOAT), strings(["1e-3", "+INF", "NaN", "-4"])),
    "cast to integers": (node("Cast", "x", "y", to=TensorProto.INT64), strings(["9007199254740993", "-4"])),
    "split": (node("StringSplit", "x", "y counts", maxsplit=1), WORDS),
    "split at a delimiter": (node("StringSplit", "x", "y counts", delimiter="e"), WORDS[:, ::2].copy()),
    "regex": (node("RegexFullMatch", "x", "y", pattern=r"[[:lower:]]\w+|\w.{4}"), WORDS),
    "unique": (node("Unique", "x", "y firsts inverse counts", sorted=0), WORDS),
    "unique rows": (node("Unique", "x", "y firsts inverse counts", axis=0), WORDS[[0, 1, 0]]),
}


@pytest.mark.parametrize("name", ONE_NODE)
def test_one_node(name, device):
    operator, x = ONE_NODE[name]
    session = against_onnxruntime([operator], x, device, " ".join(operator.output))
    assert [x.op_type for x in session.host_nodes] == [operator.op_type]


def test_a_classifier_between_kernels_gives_labels_and_maps(device):
    labels = {"classlabels_strings": ["low", "mid", "high"]}
    weights = {"coefficients": random(9).tolist(), "intercepts": [0.0, 0.1, 0.2], "post_transform": "SOFTMAX"}
    nodes = [
        node("Neg", "x", "n"),
        ml("LinearClassifier", "n", "y p", **labels, **weights),
        ml("ZipMap", "p", "maps", **labels),
    ]
    session = against_onnxruntime(nodes, random(8, 3), device, "y maps")
    assert [x.op_type for x in session.host_nodes] == ["ZipMap"]


def test_maps_are_built_for_each_caller_who_takes_them_and_no_other(device, monkeypatch):
    nodes, feeds = [node("Neg", "x", "n"), ml("ZipMap", "n", "y", classlabels_int64s=[4, 5])], {"x": random(3, 2)}
    session = onnxgpu.Session(model(nodes, {"x": tensor(shape=[3, 2])}, "n y"), device=device)
    binding = session.bind(feeds)
    binding.read()[1][0].clear()
    assert binding.read()[1] == [{4: -a, 5: -b} for a, b in feeds["x"].tolist()]
    monkeypatch.delattr(Maps, "as_dicts")
    np.testing.assert_array_equal(session.run(["n"], feeds)[0], -feeds["x"])


def test_maps_as_inputs(device):
    vectorizer = ml("DictVectorizer", string_vocabulary=["a", "b", "c"])
    against_onnxruntime([vectorizer], {"c": 2.5, "a": 1.0}, device, kind=map_of(str))
    against_onnxruntime([ml("CastMap", map_form="SPARSE", max_map=4)], {3: 2.5, 1: 1.0}, device, kind=map_of(int))


def test_the_normalizer_drops_whole_words_only(device):
    normalizer = node("StringNormalizer", "x", "y", case_change_action="UPPER", stopwords=["THE"])
    (y,) = Checked(model([normalizer], "x"), device).run(None, {"x": strings([["The", "the café", "x"]])})
    assert y.tolist() == [["THE CAFÉ", "X"]]


@pytest.mark.parametrize(
    ("operator", "error", "message"),
    [
        (node("Add", "x x", "y"), onnxgpu.UnsupportedError, "does not work on strings"),
        (node("Concat", "x n", "y", axis=0), onnxgpu.ModelError, "both where it takes one type"),
        (node("Gather", "n x", "y"), onnxgpu.ModelError, "strings where it takes numbers"),
        (node("Cast", "x", "y", to=TensorProto.FLOAT), onnxgpu.InputError, "'pear' is not a number"),
        (node("RegexFullMatch", "x", "y", pattern="("), onnxgpu.ModelError, "not a regular expression"),
        (ml("Scaler", offset=[1.0], scale=[2.0]), onnxgpu.UnsupportedError, "does not work on strings"),
    ],
)
def test_misuse_is_named(operator, error, message, device):
    with pytest.raises(error, match=f"{operator.op_type}.*{message}"):
        Checked(model([operator], "x", n=i64([[1, 2, 3]])), device).run(None, {"x": WORDS})


def test_image_decoder(device):
    pixels, file = np.arange(24, dtype=np.uint8).reshape(2, 4, 3), io.BytesIO()
    pytest.importorskip("PIL.Image").fromarray(pixels).save(file, "PNG")
    session = Checked(model([node("ImageDecoder", "x", "y", pixel_format="BGR")], "x"), device)
    assert_same_value(session.run(None, {"x": np.frombuffer(file.getvalue(), np.uint8)}), [pixels[..., ::-1]])
    assert session.run(None, {"x": np.zeros(30, np.uint8)})[0].shape == (0, 0, 3)


def test_without_pillow_the_remedy_is_named(device, monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(onnxgpu.UnsupportedError, match=r"onnxgpu\[images\]"):
        Checked(model([node("ImageDecoder", "x", "y")], "x"), device).run(None, {"x": np.zeros(3, np.uint8)})


def test_training_operators_are_refused_by_name(device):
    proto = model([node("Adam", "x x x x x x", "y", domain="ai.onnx.preview.training")], "x")
    proto.opset_import.append(helper.make_opsetid("ai.onnx.preview.training", 1))
    assert ops.support(loader.load(proto).graph.nodes[0]) is None
    with pytest.raises(onnxgpu.UnsupportedError, match="Adam is a training operator"):
        Checked(proto, device).run(None, {"x": random(1)})


def test_support():
    nodes = [
        node("Neg", "x", "a"),
        node("Neg", "x", "b", sharpness=1),
        node("Unheard", "x", "c"),
        node("Cast", "x", "d", to=TensorProto.STRING),
        ml("ZipMap"),
    ]
    assert list(map(ops.support, loader.load(model(nodes, "x")).graph.nodes)) == ["kernel", None, None, "host", "host"]


def test_run_lists_the_nodes_that_ran_in_python(device, tmp_path):
    nodes = [
        ml("ZipMap", classlabels_int64s=[4, 5], name="zip"),
        node("Cast", "x", "text", to=TensorProto.STRING, name="spell"),
    ]
    onnx.save(model(nodes, {"x": tensor(shape=[1, 2])}, "y text"), path := str(tmp_path / "model.onnx"))
    assert (
        "zip (ZipMap), spell (Cast)"
        in CliRunner().invoke(run, [path, "--device", device], catch_exceptions=False).stdout
    )
    report = json.loads(CliRunner().invoke(run, [path, "--device", device, "--json"]).stdout)
    assert report["host_nodes"][0] == {"name": "zip", "op_type": "ZipMap"}


def test_run_shows_only_the_start_of_a_long_sequence(device, tmp_path):
    onnx.save(
        model([node("SplitToSequence", "x", "y")], {"x": tensor(shape=[30])}), path := str(tmp_path / "model.onnx")
    )
    text = CliRunner().invoke(run, [path, "--device", device], catch_exceptions=False).stdout
    assert ("y[7]" in text, "y[8]" in text, "y has 30 items" in text) == (True, False, True)
