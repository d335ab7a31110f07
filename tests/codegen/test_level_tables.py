"""Weights whose 4-bit codes stand for a table of levels, as MatMulBnb4's do, and blocks that run on across columns."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import onnxgpu
from onnxgpu.ops.quantization.packed import FORMATS
from onnxgpu.planner.planner import size_name
from tests.codegen.test_packed_weights import (
    BRAIN,
    HALF,
    MICROSOFT,
    TOLERANCES,
    check_kernel,
    draw,
    n_bits_node,
    with_epilogue,
)
from tests.support.graphs import check, model_of, node, random
from tests.support.plans import plan_for

FP4, NF4 = 0, 1


def bnb4_node(x, y, depth, columns, dtype=HALF, block=64, quant_type=NF4, seed=0):
    """A MatMulBnb4 and its constants."""
    count = depth * columns
    constants = {
        f"{y}_codes": draw(count, seed).integers(0, 256, (count + 1) // 2, np.uint8),
        f"{y}_scales": random(-(-count // block), dtype=dtype, seed=seed, scale=2 * depth**-0.5),
    }
    sizes = {"K": depth, "N": columns, "block_size": block, "quant_type": quant_type}
    return node("MatMulBnb4", " ".join([x, *constants]), y, **sizes, **MICROSOFT), constants


def bnb4(rows, depth, columns, dtype=HALF, **form):
    product, constants = bnb4_node("x", "p", depth, columns, dtype, **form)
    return with_epilogue([product], constants, rows, depth, columns, dtype)


FORMS = {
    "nf4": lambda rows: bnb4(rows, 192, 48),
    "fp4_float32": lambda rows: bnb4(rows, 160, 20, np.float32, block=16, quant_type=FP4),
    "bfloat16_half_blocks": lambda rows: bnb4(rows, 96, 40, BRAIN),
    "odd_sizes": lambda rows: bnb4(rows, 77, 67, block=16, quant_type=FP4),
    "odd_float32": lambda rows: bnb4(rows, 141, 24, np.float32),
    "bfloat16_block_over_columns": lambda rows: bnb4(rows, 100, 24, BRAIN, block=512),
}
ON_A_GPU = [pytest.param(*x, marks=pytest.mark.gpu) for x in ((16, None), (300, None), (300, "mma"))]


def sizes_of(model, feeds, arch):
    """The bytes of a plan's constants, and of the largest buffer that it writes."""
    segment = plan_for(model, feeds, arch)
    written = max(x.nbytes.attr for launch in segment.launches for x in launch.written)
    return sum(x.nbytes.attr for x in set(segment.constants)), written


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "tier"), [(3, None), *ON_A_GPU])
def test_every_form_is_decoded_by_its_product(device, tensor_cores, form, rows, tier):
    check_kernel(*FORMS[form](rows), device, "Levels<", tier=tier)


@pytest.mark.parametrize(
    ("form", "rows", "tier"),
    [
        ("nf4", 37, None),
        ("odd_float32", 37, None),
        ("bfloat16_block_over_columns", 37, "mma"),
        ("odd_sizes", 37, "turing"),
        ("odd_sizes", 2, "portable"),
        ("bfloat16_half_blocks", 37, "portable"),
    ],
)
def test_other_rows_and_tiers(device, hopper, form, rows, tier):
    model, feeds = FORMS[form](rows)
    check(model, feeds, device, TOLERANCES[feeds["x"].dtype.type], precision="tf32", tier=tier)


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90a"])
@pytest.mark.parametrize("dtype", [HALF, np.float32])
@pytest.mark.parametrize(("rows", "depth"), [(1, 1024), (20, 1024), (1, 1023), (20, 1023), (20, 992)])
def test_they_are_never_unpacked(arch, dtype, rows, depth):
    held, written = sizes_of(*bnb4(rows, depth, 256, dtype), arch)
    assert held < 0.7 * depth * 256 and written < depth * 256


def test_prompt_and_decode_share_one_copy():
    model, dynamic = bnb4(1, 77, 32)[0], [size_name(x, 0) for x in ("x", "skip")]
    segments = [plan_for(model, bnb4(rows, 77, 32)[1], "sm_90a", dynamic=dynamic) for rows in (1, 16, 200)]
    assert len({frozenset(x.key for x in segment.constants) for segment in segments}) == 1


@pytest.mark.parametrize(
    ("dtype", "precision", "depth", "quant_type", "error"),
    [
        (np.float32, "fp32", 45, FP4, 2**-23),
        (np.float32, "fp32", 64, NF4, 2**-23),
        (np.float32, "tf32", 45, NF4, 2**-11 + 2**-14),  # the weight is rounded, and hardly its level
        (np.float32, "tf32", 64, FP4, 2**-11 + 2**-14),
        (HALF, "tf32", 45, FP4, 2**-10),  # both are
        (HALF, "tf32", 64, NF4, 2**-10),
    ],
)
def test_each_weight_is_onnxruntimes(device, tensor_cores, dtype, precision, depth, quant_type, error):
    """Its quantiser makes the codes, and an identity matrix reads the weights back."""
    onnxruntime = pytest.importorskip("onnxruntime")
    quantizers = pytest.importorskip("onnxruntime.quantization.matmul_bnb4_quantizer")
    weights = random(depth, 24, dtype=dtype)

    def quantized(dtype):
        feeds = {"x": np.eye(depth, dtype=dtype)}
        model = model_of([node("MatMul", "x w", "y")], feeds, {"w": weights.astype(dtype)}, opset=21)
        quantizer = quantizers.MatMulBnb4Quantizer(model, quant_type, 32)
        quantizer.process()
        assert [x.op_type for x in quantizer.model.model.graph.node] == ["MatMulBnb4"]
        return quantizer.model.model, feeds

    model, feeds = quantized(np.float32)
    (want,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feeds)
    model, feeds = quantized(dtype)
    with onnxgpu.Session(model, device=device, precision=precision) as session:
        np.testing.assert_allclose(session.run(None, feeds)[0].astype(np.float32), want, error, 2**-25)


def gathered(levels, bits=4):
    """A codebook in standard operators, with a scale for each column."""
    codes = draw(3).integers(0, 2**bits, (256, 40)).astype({2: ml_dtypes.uint2, 4: ml_dtypes.uint4}[bits])
    nodes = [node("Cast", "codes", "i", to=7), node("Gather", "levels i", "l"), node("Mul", "l scales", "w")]
    constants = {"codes": codes, "levels": np.float32(levels), "scales": random(40, scale=0.06 / np.max(levels))}
    return with_epilogue([*nodes, node("MatMul", "x w", "p")], constants, 3, 256, 40, np.float32, opset=25)


@pytest.mark.parametrize("bits", [2, 4])
def test_a_table_in_standard_operators(device, tensor_cores, bits):
    check_kernel(*gathered(np.linspace(-2, 3, 16) ** 3, bits), device, "Levels<")


def test_levels_beyond_float16_are_folded(device, tensor_cores):
    model, feeds = gathered(np.linspace(-1e6, 1e6, 16))
    check(model, feeds, device, 1e-2, precision="fp16")


def test_integers_whose_blocks_run_on_across_columns(device, tensor_cores):
    codes = draw(4).integers(-128, 128, 24 * 75 + 29, np.int8)
    constants = {"w": codes[:-29], "s": random(29, dtype=HALF, scale=1e-3), "z": codes[-29:], "to": np.array([24, 75])}
    nodes = [node("DequantizeLinear", "w s z", "d", axis=0, block_size=64), node("Reshape", "d to", "m")]
    nodes += [node("Gemm", "x m", "p", transB=1)]
    check_kernel(*with_epilogue(nodes, constants, 3, 75, 24, HALF), device, "STORED_ZEROS, true>")


@pytest.mark.skipif(not onnx.defs.has("DequantizePacked"), reason="the operator is newer than this onnx")
@pytest.mark.parametrize("name", ["q4_0", "iq4_nl", "mxfp4", "nvfp4"])
def test_blocks_of_gguf(device, tensor_cores, name):
    elements, nbytes, _ = FORMATS[f"gguf:{name}"]
    blocks = draw(5).integers(0, 256, (16 * 128 // elements, nbytes), np.uint8)
    scale = {"mxfp4": [121], "nvfp4": [8, 10, 12, 14]}.get(name, HALF([0.002]).view(np.uint8))
    blocks[:, : len(scale)] = scale
    nodes = [node("DequantizePacked", "w", "d", format=f"gguf:{name}", shape=[16, 128])]
    nodes += [node("Gemm", "x d", "p", transB=1)]
    layer = with_epilogue(nodes, {"w": blocks.ravel()}, 3, 128, 16, np.float32, opset=29)
    check_kernel(*layer, device, "EncodedWeights<")


@pytest.mark.parametrize(("quant_type", "launches"), [(NF4, 1), (FP4, 2)])
def test_a_gate_joins_products_with_one_table(device, tensor_cores, quant_type, launches):
    gate, gate_weights = bnb4_node("x", "gate", 75, 64)
    up, up_weights = bnb4_node("x", "up", 75, 64, quant_type=quant_type, seed=1)
    feeds = {"x": random(2, 75, dtype=HALF)}
    model = model_of([gate, up, node("Relu", "gate", "r"), node("Mul", "r up", "y")], feeds, gate_weights | up_weights)
    assert check(model, feeds, device, 1e-2, precision="tf32").launches == launches


def test_projections_of_different_forms_stay_packed(device, tensor_cores):
    parts = [bnb4_node("x", "q", 250, 64), bnb4_node("x", "k", 250, 32, seed=1), n_bits_node("x", "v", 250, 32, bits=8)]
    nodes = [*(product for product, _ in parts), node("Attention", "q k v", "y", q_num_heads=2, kv_num_heads=1)]
    feeds = {"x": random(1, 9, 250, dtype=HALF)}
    model = model_of(nodes, feeds, {name: x for _, weights in parts for name, x in weights.items()}, opset=23)
    check(model, feeds, device, 1e-2, precision="tf32")
    products = [x for x in plan_for(model, feeds, "sm_80").launches if x.kernel.family == "mma"]
    assert ["EncodedWeights<" in x.kernel.source for x in products] == [True, True]


@pytest.mark.parametrize(("depth", "columns", "block"), [(50, 24, 12), (50, 5, 16), (3, 24, 16)])
def test_what_no_kernel_decodes_is_folded_once(device, depth, columns, block):
    model, feeds = bnb4(9, depth, columns, np.float32, block=block)
    check(model, feeds, device)
    assert len(plan_for(model, feeds, "sm_90a", precision="fp32").launches) == 1
