"""The small products that condition layers merge, and the sequences of joint attention are joined without a copy."""

import numpy as np
import pytest

import onnxgpu
from tests.support.architecture import require
from tests.support.graphs import check, check_session, random
from tests.support.plans import plan_for
from tests.support.transformers import Layers

TOLERANCE = 1.5e-2


def silu(layers, x):
    return layers.add("Mul", x, layers.add("Sigmoid", x))


def conditioned(count=3, tokens=90, batch=3, has_own_embeddings=True, end=lambda layers, x: x, **settings):
    """Layers that a timestep and a label scale and shift, as a diffusion transformer's are."""
    layers, x = Layers(tokens, batch=batch, **settings), "x"
    layers.feeds |= {"time": random(batch, 64, dtype=layers.dtype), "label": np.arange(batch) % 5 - 1}
    layers.free |= {"time": ["batch", 64], "label": ["batch"]}
    for _ in range(count):
        condition = "time"
        if has_own_embeddings:
            label = layers.add("Gather", layers.weight(5, 64), "label")
            hidden = layers.linear(silu(layers, layers.linear("time", 64, 128)), 128, 64)
            condition = silu(layers, layers.add("Add", hidden, label))
        both = layers.add("Unsqueeze", end(layers, layers.linear(condition, 64, 128)), layers.constant([1]))
        scale, shift = layers.add("Split", both, outputs=2, axis=-1, num_outputs=2)
        x = layers.add("Add", layers.add("Mul", layers.linear(x, 64, 64), scale), shift)
    return layers.model(x)


def launches(model, feeds):
    return plan_for(model, feeds, "sm_90a").launches


def test_each_layer_of_the_perceptrons_is_one_launch(device, tensor_cores):
    assert check(*conditioned(), device, TOLERANCE, precision="tf32").launches == 3 + 3


@pytest.mark.slow
@pytest.mark.parametrize(
    "form", [{}, {"batch": 1, "tokens": 260}, {"dtype": np.float32}, {"bits": 4, "has_own_embeddings": False}], ids=str
)
def test_on_hopper(device, hopper, tensor_cores, form):
    statistics = check(*conditioned(**form), device, TOLERANCE, precision="tf32")
    require(device, form.get("dtype", np.float16))  # the count is that of tensor cores, which Turing lacks for float32
    assert statistics.launches == 3 + (1 if "bits" in form else 3)


@pytest.mark.slow
def test_with_a_free_batch(device, tensor_cores):
    model, _ = conditioned()
    with onnxgpu.Session(model, device=device, precision="tf32", dynamic=["batch"]) as session:
        for batch in 3, 4, 1:
            check_session(session, model, conditioned(batch=batch)[1], TOLERANCE)


def test_the_layers_still_share_one_binary():
    merged, *layers = launches(*conditioned(5, has_own_embeddings=False))
    assert merged.detail.startswith("3x640x64") and len(layers) == 5
    assert len({x.kernel.source for x in layers}) == 1


def test_a_decoders_step_keeps_the_weights_that_its_prompt_has():
    assert len(launches(*conditioned(tokens=1, has_own_embeddings=False))) == 3 + 3


def test_products_stay_apart_if_their_epilogues_differ():
    activations = iter(("Tanh", "Relu", "Erf"))
    model, feeds = conditioned(has_own_embeddings=False, end=lambda layers, x: layers.add(next(activations), x))
    assert len(launches(model, feeds)) == 3 + 3


def joint(batch=2, axis=2):
    """Attention over an image's tokens and a text's, which are joined after or before the heads are moved."""
    layers = Layers(40, batch=batch)
    layers.feeds["text"] = random(batch, 7, 64, dtype=layers.dtype)

    def heads(x):
        split = layers.reshape(layers.linear(x, 64, 64), 0, 0, 2, 32)
        return layers.add("Transpose", split, perm=[0, 2, 1, 3]) if axis == 2 else split

    joined = [layers.add("Concat", heads("text"), heads("x"), axis=axis) for _ in range(3)]
    joined = joined if axis == 2 else [layers.add("Transpose", x, perm=[0, 2, 1, 3]) for x in joined]
    mixed = layers.add("Transpose", layers.add("Attention", *joined), perm=[0, 2, 1, 3])
    parts = (layers.slice(layers.reshape(mixed, 0, 0, 64), *bounds, axis=1) for bounds in ((0, 7), (7, 47)))
    return layers.model(*(layers.linear(x, 64, 64) for x in parts))


@pytest.mark.parametrize("form", [{}, pytest.param({"batch": 1, "axis": 1}, marks=pytest.mark.slow)], ids=str)
def test_joint_attention_copies_nothing(device, tensor_cores, form):
    assert check(*joint(**form), device, TOLERANCE, precision="tf32").launches == 5
    assert len(launches(*joint(**form))) == 5
