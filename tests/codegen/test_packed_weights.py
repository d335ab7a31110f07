"""Quantised weights, which stay packed, and products of a few rows with their prologues. The host emulates mma.sync."""

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from onnxgpu.planner.planner import size_name
from tests.support.architecture import require
from tests.support.graphs import assert_same, check, check_session, model_of, node, random
from tests.support.plans import plan_for
from tests.support.tiles import ENCODED_TILES, MMA_TILES, FewRowsTile

HALF, BRAIN = np.float16, ml_dtypes.bfloat16
MICROSOFT = {"domain": "com.microsoft"}
TOLERANCES = {HALF: 4e-3, np.float32: 4e-3, BRAIN: 3e-2}


def draw(*shape):
    return np.random.default_rng(shape)


def n_bits_node(x, y, depth, columns, dtype=HALF, bits=4, block=32, zeros=None, seed=0):
    """A MatMulNBits and its constants. `zeros` is None, "packed" or "float"."""
    blocks, random_bytes = -(-depth // block), np.random.default_rng(seed).integers
    constants = {
        f"{y}_codes": random_bytes(0, 256, (columns, blocks, block * bits // 8), np.uint8),
        f"{y}_scales": random(columns, blocks, dtype=dtype, seed=seed, scale=depth**-0.5 * 4 / 2**bits),
    }
    if zeros == "packed":
        constants[f"{y}_zeros"] = random_bytes(0, 256, (columns, -(-blocks * bits // 8)), np.uint8)
    elif zeros:
        constants[f"{y}_zeros"] = (random(columns, blocks, seed=2) + 2 ** (bits - 1)).astype(dtype)
    sizes = {"K": depth, "N": columns, "bits": bits, "block_size": block}
    return node("MatMulNBits", " ".join([x, *constants]), y, **sizes, **MICROSOFT), constants


def with_epilogue(nodes, constants, rows, depth, columns, dtype, opset=21):
    feeds = {"x": random(rows, depth, dtype=dtype), "skip": random(rows, columns, dtype=dtype, seed=1)}
    nodes = [*nodes, node("Sum", "p b skip", "y")]
    free = {"x": ["rows", depth], "skip": ["rows", columns]}
    return model_of(nodes, feeds, constants | {"b": random(columns, dtype=dtype)}, opset=opset, free=free), feeds


def n_bits(rows, depth, columns, dtype=HALF, **form):
    product, constants = n_bits_node("x", "p", depth, columns, dtype, **form)
    return with_epilogue([product], constants, rows, depth, columns, dtype)


def plain(rows, depth, columns, dtype=HALF):
    weights = {"w": random(depth, columns, dtype=dtype, scale=depth**-0.5)}
    return with_epilogue([node("MatMul", "x w", "p")], weights, rows, depth, columns, dtype)


def dequantized(rows, depth, columns, code, dtype=HALF, block=0, has_zeros=False, transposed=False, scale_type=None):
    """DequantizeLinear into MatMul, with a scale for each block or column, or with `block` None for the matrix."""
    is_float = "float" in np.dtype(code).name

    def codes(*shape):
        if is_float:
            return random(*shape, scale=2).astype(code)
        return draw(*shape).integers(ml_dtypes.iinfo(code).min, ml_dtypes.iinfo(code).max + 1, shape).astype(code)

    shape = () if block is None else (-(-depth // block), columns) if block else (columns,)
    weights = codes(depth, columns)
    constants = {
        "w": weights,
        "s": random(*shape, dtype=scale_type or dtype, scale=depth**-0.5 / weights.astype(float).std()),
    }
    constants |= {"z": codes(*shape)} if has_zeros else {}
    constants = {name: x.T.copy() if transposed else x for name, x in constants.items()}
    attributes = {"axis": int(bool(block) == transposed), "block_size": block or 0}
    nodes = [node("DequantizeLinear", " ".join(constants), "d", **attributes)]
    nodes += [node("Cast", "d", "c", to=10) if scale_type else node("Identity", "d", "c")]
    nodes += [node("Gemm", "x c", "p", transB=int(transposed))]
    return with_epilogue(nodes, constants, rows, depth, columns, dtype, opset=25)


FORMS = {
    "int4": lambda rows: n_bits(rows, 192, 48),
    "int4_odd_sizes": lambda rows: n_bits(rows, 77, 67, block=16, zeros="packed"),
    "int4_float32": lambda rows: n_bits(rows, 160, 20, np.float32, block=64, zeros="float"),
    "int2": lambda rows: n_bits(rows, 200, 24, bits=2, block=128, zeros="packed"),
    "int8_bfloat16": lambda rows: n_bits(rows, 96, 40, BRAIN, bits=8),
    "signed_int4_blocks": lambda rows: dequantized(
        rows, 100, 24, ml_dtypes.int4, block=24, has_zeros=True, transposed=True
    ),
    "int8_columns": lambda rows: dequantized(rows, 72, 24, np.int8),
    "uint8_wide_scale": lambda rows: dequantized(
        rows, 72, 24, np.uint8, block=None, has_zeros=True, scale_type=np.float32
    ),
    "e4m3": lambda rows: dequantized(rows, 72, 24, ml_dtypes.float8_e4m3fn, block=None),
    "e5m2": lambda rows: dequantized(rows, 72, 24, ml_dtypes.float8_e5m2, np.float32),
    "fp4": lambda rows: dequantized(rows, 72, 24, ml_dtypes.float4_e2m1fn, block=16),
}
ON_A_GPU = [pytest.param(*x, marks=pytest.mark.gpu) for x in ((16, None), (300, None), (300, "mma"))]


def check_kernel(model, feeds, device, wanted, tier=None):
    """Checks the answer, and that one launch of the wanted kind gives it. Many unaligned rows are copied first."""
    tolerance = TOLERANCES[feeds["x"].dtype.type]
    check(model, feeds, device, tolerance, precision="tf32", tier=tier)
    *copies, launch = plan_for(model, feeds, "sm_90a", tier_limit=tier).launches
    assert wanted in launch.kernel.source and len(copies) == (len(feeds["x"]) > 16 and feeds["x"][0].nbytes % 16 != 0)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("rows", "tier"), [(3, None), *ON_A_GPU])
def test_every_form_is_decoded_by_its_product(device, tensor_cores, form, rows, tier):
    check_kernel(*FORMS[form](rows), device, "EncodedWeights<", tier=tier)


@pytest.mark.parametrize(
    ("form", "rows", "tier"),
    [
        ("int4_odd_sizes", 11, None),
        ("int4_odd_sizes", 37, "mma"),
        ("int4_float32", 37, "mma"),
        ("int4_odd_sizes", 2, "portable"),
        ("signed_int4_blocks", 37, "portable"),
    ],
)
def test_other_rows_and_tiers(device, tensor_cores, form, rows, tier):
    model, feeds = FORMS[form](rows)
    check(model, feeds, device, TOLERANCES[feeds["x"].dtype.type], precision="tf32", tier=tier)


@pytest.mark.parametrize("arch", ["sm_75", "sm_80", "sm_90a"])
@pytest.mark.parametrize("rows", [1, 300])
def test_four_bit_weights_are_never_unpacked(arch, rows):
    segment = plan_for(*n_bits(rows, 256, 128), arch)
    assert len(segment.launches) == 1
    assert sum(x.nbytes.attr for x in segment.constants) == 256 * 128 * (1 / 2 + 2 / 32) + 2 * 128


def with_groups(rows, groups, zeros="float", dtype=np.float32):
    """MatMulNBits whose `g_idx` gives each row's group."""
    product, constants = n_bits_node("x", "p", len(groups), 24, dtype, zeros=zeros)
    product.input.extend([""] * (zeros is None) + ["groups"])
    return with_epilogue([product], constants | {"groups": np.int32(groups)}, rows, len(groups), 24, dtype)


def with_cast_groups(rows, groups):
    product, constants = n_bits_node("x", "p", len(groups), 24, np.float32, zeros="float")
    product.input.append("groups")
    nodes = [node("Cast", "wide_groups", "groups", to=6), product]
    return with_epilogue(nodes, constants | {"wide_groups": np.int64(groups)}, rows, len(groups), 24, np.float32)


SCATTERED = {
    "activation order": lambda rows: with_groups(rows, draw(1).permutation(128) // 32),
    "float16": lambda rows: with_groups(rows, draw(1).permutation(128) // 32, zeros=None, dtype=HALF),
    "groups from a Cast": lambda rows: with_cast_groups(rows, draw(1).permutation(128) // 32),
    "uneven groups": lambda rows: with_groups(rows, draw(2).integers(0, 5, 160) ** 2 % 5, zeros=None),
    "blocks of 12": lambda rows: dequantized(rows, 100, 24, np.int8, np.float32, block=12, has_zeros=True),
    "blocks of 5": lambda rows: dequantized(rows, 73, 24, ml_dtypes.int4, np.float32, block=5, transposed=True),
}


@pytest.mark.parametrize("form", SCATTERED)
@pytest.mark.parametrize("rows", [3, pytest.param(40, marks=pytest.mark.slow)])
def test_scattered_groups_and_odd_blocks_stay_packed(device, tensor_cores, form, rows):
    model, feeds = SCATTERED[form](rows)
    onnxruntime = pytest.importorskip("onnxruntime")
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    (want,) = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
    with onnxgpu.Session(model, device=device) as session:
        assert_same(session.run(None, feeds)[0], want, 4e-3)
    *gathers, product = plan_for(model, feeds, "sm_90a").launches
    assert "EncodedWeights<" in product.kernel.source
    assert [x.nbytes.attr <= 2 * feeds["x"].nbytes for launch in gathers for x in launch.written] in ([], [True])


@pytest.mark.parametrize("rows", [1, pytest.param(20, marks=pytest.mark.gpu)])
def test_onnxruntime_agrees(device, tensor_cores, rows):
    model, feeds = n_bits(rows, 192, 48, np.float32, zeros="packed")
    (want,) = pytest.importorskip("onnxruntime").InferenceSession(model.SerializeToString()).run(None, feeds)
    with onnxgpu.Session(model, device=device) as session:
        assert_same(session.run(None, feeds)[0], want, 4e-3)


@pytest.mark.parametrize(
    ("sizes", "dtype"), [((2, 128, 40), HALF), ((16, 250, 67), HALF), ((9, 64, 12), BRAIN)], ids=str
)
def test_few_rows_of_plain_weights(device, tensor_cores, sizes, dtype):
    check_kernel(*plain(*sizes, dtype), device, "PlainWeights<")


@pytest.mark.parametrize("tile", [FewRowsTile(4, 3, 2, True), FewRowsTile(2, 4, 1, False)], ids=str)
def test_several_rounds_and_a_last_block_that_is_not_full(device, tensor_cores, use_tile, tile):
    use_tile(tile)
    check_kernel(*n_bits(2, 840, 72), device, f"LOADS = {tile.loads}")


@pytest.mark.gpu
@pytest.mark.parametrize("build", [n_bits, plain])
@pytest.mark.parametrize("rows", [1, 4, 16])
def test_few_rows_of_a_large_matrix(device, build, rows):
    check_kernel(*build(rows, 2100, 4200), device, "few_rows_gemm")


@pytest.mark.gpu
@pytest.mark.parametrize("tile", [*ENCODED_TILES, *MMA_TILES], ids=str)
def test_every_tile_for_many_rows(device, use_tile, tile):
    use_tile(tile)
    tier = "mma" if tile in MMA_TILES else None
    check_kernel(*n_bits(2100, 840, 2200), device, "EncodedWeights<", tier=tier)


@pytest.mark.parametrize("build", [n_bits, plain])
def test_prompt_and_decode_share_one_copy(device, tensor_cores, build):
    model, dynamic = build(1, 128, 32)[0], [size_name(x, 0) for x in ("x", "skip")]
    segments = [plan_for(model, build(rows, 128, 32)[1], "sm_90a", dynamic=dynamic) for rows in (1, 3, 16, 200)]
    assert len({frozenset(x.key for x in segment.constants) for segment in segments}) == 1
    with onnxgpu.Session(model, device=device, dynamic=["rows"]) as session:
        for rows in 20, 6, 16:
            check_session(session, model, build(rows, 128, 32)[1], 4e-3)


@pytest.mark.parametrize("bits", [4, *(pytest.param(x, marks=pytest.mark.gpu) for x in (2, 8))])
def test_a_tied_embedding_is_looked_up_in_the_packed_codes(device, tensor_cores, bits):
    head, constants = n_bits_node("h", "y", 128, 96, bits=bits)
    sizes = {"bits": bits, "block_size": 32}
    nodes = [node("Reshape", "y_codes rows", "table")]
    nodes += [node("GatherBlockQuantized", "table ids y_scales", "h", **sizes, **MICROSOFT), head]
    feeds = {"ids": np.array([0, 95, 42])}
    model = model_of(nodes, feeds, constants | {"rows": np.array([96, -1])}, "y h")
    check(model, feeds, device, 4e-3, precision="tf32")
    held = sum(x.nbytes.attr for x in set(plan_for(model, feeds, "sm_80").constants))
    assert held == constants["y_codes"].nbytes + 2 * constants["y_scales"].nbytes


def test_quantised_projections_of_attention_are_one_product(device, tensor_cores):
    parts = [
        n_bits_node("x", name, 64, width, seed=seed)
        for seed, (name, width) in enumerate(zip("qkv", (64, 32, 32), strict=True))
    ]
    nodes = [*(product for product, _ in parts), node("Attention", "q k v", "y", q_num_heads=2, kv_num_heads=1)]
    feeds = {"x": random(1, 9, 64, dtype=HALF)}
    model = model_of(nodes, feeds, {name: x for _, weights in parts for name, x in weights.items()}, opset=23)
    check(model, feeds, device, 1e-2, precision="tf32")
    (product,) = (x for x in plan_for(model, feeds, "sm_80").launches if x.kernel.family == "mma")
    assert "EncodedWeights<float16, uint4bit, float16," in product.kernel.source


NORMS = {
    "rms": [node("SimplifiedLayerNormalization", "x gain", "h")],
    "layer": [node("LayerNormalization", "x gain shift", "h")],
    "spelled_out": [
        node("Cast", "x", "wide", to=1),
        node("Mul", "wide wide", "squares"),
        node("ReduceMean", "squares last", "mean"),
        node("Sqrt", "mean", "root"),
        node("Div", "wide root", "scaled"),
        node("CastLike", "scaled x", "narrow"),
        node("Mul", "gain narrow", "h"),
    ],
}


def gated_mlp(rows, norm="rms", width=136, hidden=64, is_quantized=True, outputs="y", dtype=HALF):
    constants = {
        "gain": random(width, dtype=dtype),
        "shift": random(width, dtype=dtype, seed=1),
        "last": np.array([-1]),
    }

    def linear(x, y, depth, columns):
        if is_quantized:
            product, weights = n_bits_node(x, y, depth, columns, dtype, seed=len(constants))
        else:
            product = node("MatMul", f"{x} {y}_weights", y)
            weights = {f"{y}_weights": random(depth, columns, dtype=dtype, seed=len(constants), scale=depth**-0.5)}
        constants.update(weights)
        return product

    nodes = [*NORMS[norm], linear("h", "gate", width, hidden), linear("h", "up", width, hidden)]
    nodes += [node("Sigmoid", "gate", "s"), node("Mul", "gate s", "silu"), node("Mul", "silu up", "inner")]
    nodes += [linear("inner", "down", hidden, width), node("Add", "x down", "y")]
    feeds = {"x": random(1, rows, width, dtype=dtype) + dtype(3)}
    return model_of(nodes, feeds, constants, outputs, free={"x": [1, "rows", width]}), feeds


@pytest.mark.parametrize(
    ("rows", "norm", "form"),
    [(1, "rms", {}), (3, "layer", {"width": 131}), (1, "spelled_out", {"is_quantized": False, "width": 128})],
)
def test_a_gated_mlp_with_its_norm_is_two_launches(device, tensor_cores, rows, norm, form):
    assert check(*gated_mlp(rows, norm, **form), device, 1e-2, precision="tf32").launches == 2


def test_a_prologue_with_a_free_number_of_rows(device, tensor_cores):
    require(device, np.float32)
    model = gated_mlp(1, dtype=np.float32)[0]
    with onnxgpu.Session(model, device=device, dynamic=["rows"]) as session:
        for rows in 4, 2:
            check_session(session, model, gated_mlp(rows, dtype=np.float32)[1], 1e-2)
            assert session.statistics.launches == 2


@pytest.mark.parametrize(("rows", "outputs", "launches"), [(1, "y h", 3), (9, "y", 3), (1, "y gate", 2)])
def test_a_norm_keeps_its_launch_if_others_read_it_or_rows_are_many(rows, outputs, launches):
    assert len(plan_for(*gated_mlp(rows, outputs=outputs), "sm_80").launches) == launches
