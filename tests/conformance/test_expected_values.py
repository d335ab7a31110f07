"""Shows, without onnxgpu, that each listed node test is random or has an expected value that is at fault."""

import itertools
import pickle

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from onnx.backend.test.runner import Runner

from tests.conformance.catalogue import all_cases
from tests.conformance.expected import EXPECTED_FAILURES


def attributes_of(case):
    (node,) = case.model.graph.node
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def assert_rejected(case, right):
    """onnx's runner refuses the right answer, for its values and not for its shape or type."""
    ((_, (expected,)),) = case.data_sets
    assert right.shape == expected.shape
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        Runner.assert_similar_outputs([expected], [right.astype(expected.dtype)], case.rtol, case.atol)


def assert_onnxruntime_gives(case, right):
    ((inputs, _),) = case.data_sets
    model = case.model
    model.ir_version, model.opset_import[0].version = 10, min(model.opset_import[0].version, 22)
    session = onnxruntime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    (got,) = session.run(None, {info.name: x for info, x in zip(model.graph.input, inputs, strict=True)})
    np.testing.assert_allclose(got, right, rtol=1e-4, atol=1e-5)


def is_random(case):
    """The operator draws numbers, by a generator that the standard does not fix."""
    ((inputs, _),) = case.data_sets
    if "dropout" in case.name:
        _, ratio, is_training = inputs
        assert is_training
        assert 0 < ratio < 1
    else:
        assert {"Bernoulli", "RandomUniformLike"} & {node.op_type for node in case.model.graph.node}
        assert ((inputs[0] > 0) & (inputs[0] < 1)).any()


def has_noise_for_zero(case):
    (((x, *_), (expected,)),) = case.data_sets
    signal = x[..., 0].astype(np.float64) + 1j * x[..., 1]
    spectrum = np.fft.ifft(signal, axis=1)
    right = np.stack([spectrum.real, spectrum.imag], -1)
    assert_rejected(case, right)
    is_refused = ~np.isclose(right, expected, case.rtol, case.atol)
    assert np.abs(right[is_refused]).max() < 1e-12


def aligns_no_corners(case):
    """x_original = x_resized * (length_original - 1) / (length_resized - 1) takes the last pixel to the last."""
    (((x, _), (expected,)),) = case.data_sets
    assert attributes_of(case)["coordinate_transformation_mode"] == b"align_corners"
    last_row = -1 if expected.shape[2] > 1 else 0
    corner = x[0, 0, last_row, -1]  # every mode of interpolation gives a pixel's own value at that pixel
    assert abs(expected[0, 0, last_row, -1] - corner) > case.atol + case.rtol * corner


def unpools_into_another_shape(case):
    """The standard's indices count through the flattened tensor, which has the shape output_shape."""
    (((x, indices, shape), _),) = case.data_sets
    right = np.zeros(shape, x.dtype)
    right.flat[indices.ravel()] = x.ravel()
    assert_onnxruntime_gives(case, right)
    assert_rejected(case, right)


def counts_pads_that_it_lacks(case):
    """The node has no pads, so count_include_pad has none to count, and each output is the mean of its pixels."""
    (((x,), (expected,)),) = case.data_sets
    attributes = attributes_of(case)
    assert not {"pads", "auto_pad"} & attributes.keys()
    geometry = list(zip(attributes["strides"], attributes["kernel_shape"], attributes["dilations"], strict=True))
    right = np.empty(expected.shape)
    for at in itertools.product(*map(range, expected.shape[2:])):
        window = [slice(i * s, i * s + k * d, d) for i, (s, k, d) in zip(at, geometry, strict=True)]
        right[(0, 0, *at)] = x[(0, 0, *window)].mean(dtype=np.float64)
    assert_onnxruntime_gives(case, right)
    assert_rejected(case, right)


def fails_against_itself(case):
    """The runner takes the length of each expected element, and one is a scalar. So only no elements would pass."""
    ((_, (expected,)),) = case.data_sets
    first, *others = expected
    for stand_in in (first, first.reshape(1), [first], first.item()):
        with pytest.raises(TypeError, match="Unable to compare"):
            Runner.assert_similar_outputs([expected], [[stand_in, *others]], case.rtol, case.atol)
    with pytest.raises(AttributeError):
        Runner.assert_similar_outputs([expected], [np.array(expected, object)], case.rtol, case.atol)

    # The model's output admits any rank. The loop's body, which makes that output, declares scalars.
    def element_type(info):
        return info.type.sequence_type.elem_type.tensor_type

    assert not element_type(case.model.graph.output[0]).HasField("shape")
    declared = element_type(attributes_of(case)["body"].output[1])
    assert declared.HasField("shape")
    assert {x.ndim for x in expected} - {len(declared.shape.dim)}


PROOFS = {
    "test_bernoulli": is_random,
    "test_training_dropout": is_random,
    "test_dft_inverse": has_noise_for_zero,
    "test_resize_downsample": aligns_no_corners,
    "test_maxunpool": unpools_into_another_shape,
    "test_averagepool": counts_pads_that_it_lacks,
    "test_loop16": fails_against_itself,
}


@pytest.fixture(scope="module")
def listed():
    return {case.name: case.pickled for case in all_cases() if case.name in EXPECTED_FAILURES}


@pytest.mark.parametrize("name", EXPECTED_FAILURES)
def test_no_right_answer_passes(name, listed):
    (proof,) = [proof for start, proof in PROOFS.items() if name.startswith(start)]
    proof(pickle.loads(listed[name]))
