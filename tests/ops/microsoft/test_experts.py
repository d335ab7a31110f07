"""MoE and QMoE beyond the random cases: the tensor cores' kernels, what a plan reads, and forms with no CPU kernel."""

import hashlib
import re
from functools import partial

import ml_dtypes
import numpy as np
import pytest
from onnx import numpy_helper

import onnxgpu
from onnxgpu.devices.toolchain.compilers import Nvrtc
from onnxgpu.errors import ModelError, UnsupportedError
from onnxgpu.validation import validate
from tests.ops.lone_node import Fixed
from tests.ops.microsoft.cases import Case, CaseDraw, array_of, model_for
from tests.ops.microsoft.compare import assert_matches, disagreements, through_lowering, through_reference
from tests.ops.microsoft.generators import experts
from tests.ops.microsoft.oracle import Oracle
from tests.support.architecture import require
from tests.support.graphs import assert_same, check_session, node, random, relative_error
from tests.support.launched import launched
from tests.support.plans import plan_for

HALF, BRAIN = np.float16, ml_dtypes.bfloat16
# Name -> a function that stores a projection, and the attributes that say so.
FORMATS = {
    "dense": (experts.dense, {}),
    "int2": (partial(experts.integers, bits=2, block=16), {"expert_weight_bits": 2, "block_size": 16}),
    "int4": (partial(experts.integers, block=32), {"block_size": 32}),
    "int4 with zeros": (partial(experts.integers, block=16, has_zeros=True), {"block_size": 16}),
    "int8": (partial(experts.integers, bits=8, has_zeros=True), {"expert_weight_bits": 8}),
    "cutlass": (partial(experts.integers, block=32, is_prepacked=True), {"block_size": 32}),
    "mxfp4": (experts.fp4, {"quant_type": "fp4"}),
    "nvfp4": (partial(experts.fp4, block=16), {"quant_type": "nvfp4"}),
    "fp8": (partial(experts.fp8, block=128), {"quant_type": "fp8", "block_size": 128}),
}


def layer_of_experts(form, dtype, tokens, count=3, hidden=160, inner=96, **attributes):
    """Returns a case as a decoder has it: constant weights, two choices, and SwiGLU."""
    draw, (store, stated) = CaseDraw(tokens), FORMATS[form]
    draw.dtype = dtype
    attributes = {
        "k": 2,
        "normalize_routing_weights": 1,
        "activation_type": "swiglu",
        "swiglu_fusion": 1,
        **stated,
        **attributes,
    }
    case = experts.mixture(
        draw, "MoE" if form == "dense" else "QMoE", (1, tokens), count, hidden, inner, store, attributes
    )
    case.operands[2:] = [x if x is None else Fixed(x) for x in case.operands[2:]]
    return case


@pytest.fixture(scope="module")
def oracle():
    with Oracle() as running:
        yield running


def families_run(device, oracle, case, precision="fp32"):
    """Checks a case against its equivalent in ONNX Runtime, and returns the families of the kernels that ran."""
    model, feeds, _ = model_for([case])
    with launched() as kernels, onnxgpu.Session(model, device=device, precision=precision) as session:
        outputs, wanted = session.run(None, feeds), case.equivalent(oracle)
    assert_matches(case, outputs, wanted)
    # The weights, the inner values and the experts' results are each rounded once, and so is their sum.
    assert relative_error(*outputs, *wanted) < ml_dtypes.finfo(BRAIN if outputs[0].dtype == BRAIN else HALF).eps
    return {kernel.family for kernel in kernels}


@pytest.mark.parametrize(
    ("form", "dtype", "tokens", "family"),
    [
        ("int4", HALF, 1, "expert_gemv_mma"),
        ("int4 with zeros", BRAIN, 11, "expert_gemv_mma"),
        ("mxfp4", HALF, 3, "expert_gemv_mma"),
        ("nvfp4", BRAIN, 2, "expert_gemv_mma"),
        ("fp8", HALF, 6, "expert_gemv_mma"),
        ("int4", HALF, 100, "expert_gemm"),
        ("int8", HALF, 30, "expert_gemm"),
        ("int2", BRAIN, 50, "expert_gemm"),
        ("dense", HALF, 55, "expert_gemm"),
        ("int4", np.float32, 40, "expert_gemm"),
    ],
)
def test_the_tensor_cores_agree(device, oracle, tensor_cores, form, dtype, tokens, family):
    require(device, dtype)
    case = layer_of_experts(form, dtype, tokens)
    case.tolerance = 6e-3  # TF32 has the digits of float16
    assert family in families_run(device, oracle, case, "tf32")


def test_tiles_that_the_sizes_do_not_fill(device, oracle, tensor_cores):
    case = layer_of_experts("dense", HALF, 20, hidden=13, inner=131, activation_type="gelu", swiglu_fusion=0)
    assert "expert_gemm" in families_run(device, oracle, case)


def test_a_depth_of_several_rounds_and_more_choices_than_are_unrolled(device, oracle):
    families_run(device, oracle, layer_of_experts("dense", np.float32, 1, count=40, hidden=600, inner=2, k=35))


def test_one_session_serves_prompts_and_tokens_with_no_graph_break(device):
    case = layer_of_experts("int4", HALF, 77, hidden=32, inner=32)
    model, feeds, _ = model_for([case])
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "tokens"
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "tokens"
    plan_for(model, feeds, "sm_90a")  # which demands a single segment
    with onnxgpu.Session(model, device=device, dynamic=["tokens"]) as session:
        for count in (77, 1, 3, 50, 7, 0):
            check_session(session, model, {name: x[..., :count, :] for name, x in feeds.items()})


@pytest.mark.parametrize("tokens", [1, 40])
def test_an_expert_that_no_token_chooses_is_not_read(device, tokens):
    case = layer_of_experts("dense", np.float32, tokens, hidden=8, inner=8)
    case.operands[1][:, 1] = -100
    (wanted,) = through_reference([case])
    for weights in case.operands[2], case.operands[4]:
        weights.array[1] = np.nan
    assert_same(*through_lowering(device, [case]), wanted)


@pytest.mark.parametrize("form", ["cutlass", "mxfp4"])
@pytest.mark.parametrize("tokens", [1, 300])
def test_no_run_unpacks_or_rearranges_weights(form, tokens):
    model, feeds, _ = model_for([layer_of_experts(form, HALF, tokens, hidden=128, inner=64)])
    families = [launch.kernel.family for launch in plan_for(model, feeds, "sm_90a").launches]
    products = ["expert_gemv_mma"] * 2 if tokens == 1 else ["expert_groups", "expert_gemm", "expert_gemm"]
    assert families == ["expert_choice", *products, "map"]


@pytest.mark.parametrize(
    ("arch", "form", "dtype", "tokens"),
    [("sm_75", "int4", HALF, 100), ("sm_80", "mxfp4", BRAIN, 1), ("sm_90a", "int4", HALF, 100)],
)
def test_weights_are_loaded_16_bytes_at_a_time(arch, form, dtype, tokens):
    model, feeds, _ = model_for([layer_of_experts(form, dtype, tokens)])
    kernel = next(x.kernel for x in plan_for(model, feeds, arch).launches if x.kernel.family.startswith("expert_gem"))
    ptx = Nvrtc(arch.replace("sm", "compute")).ptx(kernel.source)
    assert re.search(r"ld\.global\.v4\.[ub]32", ptx) and ".local" not in ptx
    assert ("mma.sync.aligned.m16n8k8" if arch == "sm_75" else "mma.sync.aligned.m16n8k16") in ptx


@pytest.mark.parametrize(("bits", "digest"), [(4, "a19b9cca1d2c67fa"), (8, "43f8a1de3bd6a45f")])
def test_the_cases_are_prepacked_as_onnxruntime_genai_does_it(bits, digest):
    """The digests are of what the builder of its release 0.18 makes of these codes."""
    codes = (np.arange(32 * 192) ** 2 % 251 % 2**bits).reshape(1, 32, 192)
    assert hashlib.sha256(experts.for_cutlass(codes, bits)).hexdigest()[:16] == digest


def test_the_sparse_mixer_shares_only_among_close_experts(device):
    """The CPU provider ignores the attribute. These shares are those of `sparsemixer` in transformers' Phi-3.5-MoE."""
    logits = np.float32([[1, 2, -1, 1.99], [3, 1, 0.99, 0.985], [-1, -1.01, -4, -2]])
    wanted = np.float32([[0, 0.5025, 0, 1.0], [1.0, 0.336116, 0, 0], [0.5025, 1.0, 0, 0]])
    zeros = np.zeros((4, 4, 4), np.float32)
    operands = [logits, logits, zeros, None, zeros, np.eye(4, dtype=np.float32)]
    case = Case(operands, {"k": 2, "use_sparse_mixer": 1}, op_type="MoE")
    for compute in through_reference, partial(through_lowering, device):
        assert not disagreements(compute, [(case, [wanted])])


def _cut_short(position):
    def change(case):
        case.operands[position] = array_of(case.operands[position])[:, :-1]

    return change


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 4}, ModelError, "k is 4, but there are 3 experts"),
        ({"swiglu_fusion": 0}, ModelError, "swiglu needs either fc3 or a swiglu_fusion"),
        ({"activation_type": "tanh"}, ModelError, "activation_type must be"),
        ({"block_size": 16}, ModelError, "the scales of fc1 must have the shape"),
        ({"expert_weight_bits": 3}, UnsupportedError, "experts of 3 bits"),
        ({"quant_type": "wfp4afp8"}, UnsupportedError, "quantising the activations"),
        ({"weights_prepacked": 1}, UnsupportedError, "no known prepacked layout; export .* qmoe_weights_prepacked=0"),
        (_cut_short(1), ModelError, "router_probs must have the shape"),
        (_cut_short(2), ModelError, "the weights of fc1, of shape .* do not hold 192 rows"),
    ],
)
def test_a_node_that_cannot_run_is_named_with_the_cause(change, error, message):
    case = layer_of_experts("int4", HALF, 1)
    change(case) if callable(change) else case.attributes.update(change)
    with pytest.raises(error, match=message):
        plan_for(*model_for([case])[:2], "sm_90a")


def test_validate_explains_a_token_that_a_near_tie_sends_to_another_expert(device):
    """The device rounds the router's values to float16 at other places than the reference does."""
    case = layer_of_experts("dense", HALF, 400, count=8, hidden=8, inner=8)
    model, feeds, _ = model_for([case])
    weights = {"down": random(8, 32, dtype=HALF), "up": random(32, 8, dtype=HALF, scale=0.002) + HALF(0.1)}
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    model.graph.node[0].input[1] = "logits"
    model.graph.node.insert(0, node("Softplus", "scores", "logits"))
    model.graph.node.insert(0, node("MatMul", "inner up", "scores"))
    model.graph.node.insert(0, node("MatMul", "x1_0 down", "inner"))
    (output,) = validate(model, feeds, device=device).outputs
    assert not output.failed and [tie.op_type for tie in output.near_ties] == ["MoE"]
