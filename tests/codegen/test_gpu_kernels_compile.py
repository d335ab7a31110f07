"""The GPU kernels as NVRTC sees them, which needs no GPU: no spills, no serialised wgmma, no hoistable loads."""

import re

import ml_dtypes
import numpy as np
import pytest

from onnxgpu.codegen.backends.mma.gemm import MmaGemm
from onnxgpu.devices.toolchain.compilers import Nvrtc
from onnxgpu.executor.timing import probed
from onnxgpu.planner.planner import size_name
from tests.codegen.test_level_tables import bnb4
from tests.codegen.test_packed_weights import FORMS, gated_mlp, n_bits, plain
from tests.codegen.test_products import convolution, linear
from tests.planner.test_attention import heads, masked_attention
from tests.support.graphs import model_of, node, random
from tests.support.plans import plan_for
from tests.support.tiles import ATTENTION_TILES, WGMMA_TILES, implicit_gemms

ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90a", "sm_100", "sm_120"]


def compile_cleanly(kernel, arch="sm_90a"):
    # Where there is a driver, NVRTC has a cache of its own, and a hit leaves no log.
    binary, log = Nvrtc(arch, ["--ptxas-options=-v", "--no-cache"]).compile(kernel.source)
    assert not re.search(r"C75\d\d", log), log
    assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log
    return binary


def kernels_of(segment, family):
    kernels = list(dict.fromkeys(launch.kernel for launch in segment.launches if launch.kernel.family == family))
    assert kernels
    return kernels


def transformer_block(dtype, rows=2048):
    feeds = heads(2, 4, 70, 70, 64, dtype) | {
        "mask": random(2, 1, 1, 70, dtype=dtype),
        "x": random(rows, 256, dtype=dtype),
    }
    model = masked_attention(feeds, outputs="y z")
    weights = model_of([], {}, {"w1": random(256, 1024, dtype=dtype), "b1": random(1024, dtype=dtype)}, outputs="")
    model.graph.initializer.extend(weights.graph.initializer)
    model.graph.node.extend(
        [
            node("MatMul", "x w1", "h0"),
            node("Add", "h0 b1", "h1"),
            node("Gelu", "h1", "h2"),
            node("LayerNormalization", "h2 b1", "z"),
        ]
    )
    return model, feeds


@pytest.mark.parametrize("tile", WGMMA_TILES, ids=str)
def test_every_wgmma_tile(use_tile, tile):
    use_tile(tile)
    compile_cleanly(*kernels_of(plan_for(*linear(1000, 584, 520, np.float16), "sm_90a"), "wgmma"))


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "most_kib"), [("sm_75", 64), ("sm_86", 99)])
@pytest.mark.parametrize("is_convolution", [False, True])
@implicit_gemms()
def test_every_mma_tile_that_is_offered_fits_a_consumer_card(monkeypatch, arch, most_kib, is_convolution):
    monkeypatch.setattr(MmaGemm, "tuned_tiles", None)
    layer = (
        convolution((8, 128, 56, 56), 200, (3, 3), np.float16, pads=[1] * 4)
        if is_convolution
        else linear(8192, 584, 520, np.float16)
    )
    launch = plan_for(*layer, arch, tune=True).launches[-1]
    assert len(launch.variants) > 8
    for kernel in (x.kernel for x in (launch, *launch.variants)):
        compile_cleanly(kernel, arch)
        assert kernel.shared_bytes <= most_kib * 1024


@pytest.mark.parametrize("tile", ATTENTION_TILES, ids=str)
def test_every_attention_tile(use_tile, tile):
    use_tile(tile)
    compile_cleanly(*kernels_of(plan_for(*transformer_block(np.float16, rows=8), "sm_90a"), "attention"))


@pytest.mark.parametrize(
    "build",
    [
        lambda: convolution((32, 64, 28, 28), 128, (3, 3), np.float32, pads=[1] * 4),
        lambda: convolution((8, 3, 64, 64), 64, (7, 7), ml_dtypes.bfloat16, strides=[2, 2]),
        lambda: linear(2048, 256, 5001, np.float16),
        lambda: transformer_block(np.float32, rows=8192),
    ],
    ids=["tf32", "bfloat16_stem", "unaligned_rows", "tf32_gelu"],
)
@implicit_gemms()
def test_the_tiles_that_large_layers_get(build):
    for kernel in kernels_of(plan_for(*build(), "sm_90a"), "wgmma"):
        compile_cleanly(kernel), compile_cleanly(probed(kernel))


@pytest.mark.parametrize(
    ("build", "arch"),
    [
        (lambda: gated_mlp(1, width=2048, hidden=1024), "sm_90a"),
        (lambda: gated_mlp(4, "layer", width=1024, hidden=512, dtype=np.float32), "sm_80"),
        (lambda: n_bits(16, 1024, 8192, zeros="packed"), "sm_90a"),
        (lambda: plain(16, 1024, 1024), "sm_80"),
        (lambda: n_bits(4096, 256, 1024), "sm_90a"),
        (lambda: n_bits(4096, 256, 1024, np.float32, bits=8, zeros="float"), "sm_90a"),
        (lambda: FORMS["e4m3"](300), "sm_89"),
        (lambda: bnb4(1, 1024, 1024), "sm_75"),
        (lambda: bnb4(300, 250, 256, ml_dtypes.bfloat16), "sm_86"),
        (lambda: bnb4(4096, 250, 1024, np.float32), "sm_90a"),
    ],
)
def test_the_kernels_for_packed_weights(build, arch):
    for launch in plan_for(*build(), arch).launches:
        compile_cleanly(launch.kernel, arch)


@implicit_gemms()
def test_tensor_maps_with_free_sizes():
    model, feeds = convolution((2, 32, 9, 9), 32, (3, 3), np.float16, free={"x": ["n", 32, "h", "w"]})
    segment = plan_for(model, feeds, "sm_90a", dynamic=[size_name("x", axis) for axis in (0, 2, 3)])
    compile_cleanly(*kernels_of(segment, "wgmma"))


@pytest.mark.parametrize("arch", ARCHITECTURES)
def test_every_architecture(arch):
    segment = plan_for(*transformer_block(np.float16), arch)
    families = {launch.kernel.family for launch in segment.launches}
    assert families >= {"sm_75": {"turing", "attention"}, "sm_90a": {"wgmma", "attention"}}.get(
        arch, {"mma", "attention"}
    )
    for launch in (*segment.prologue, *segment.launches):
        compile_cleanly(launch.kernel, arch)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.float8_e4m3fn], ids=lambda x: x.__name__)
def test_narrow_types_compile_with_free_sizes_and_keep_global_loads(dtype):
    feeds = {"x": np.zeros((5, 24), dtype)}
    model = model_of([node("Cast", "x", "y", to=1)], feeds, free={"x": ["rows", 24]})
    (launch,) = plan_for(model, feeds, "sm_90a", dynamic=[size_name("x", 0)]).launches
    assert set(re.findall(r"\b(?:ld|st)\.(\w+)", Nvrtc("sm_90a").ptx(launch.kernel.source))) == {"param", "global"}
