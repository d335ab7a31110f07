"""Direct convolutions, with the maps before them and the pools, depthwise convolutions and totals after them."""

import math
import random as choices

import ml_dtypes
import numpy as np
import pytest

import onnxgpu
from onnxgpu.codegen.direct.tiles import Tile, Warps
from onnxgpu.plan.options import target_named
from onnxgpu.planner.planner import size_name
from onnxgpu.validation.reference import evaluate
from tests.codegen.test_gpu_kernels_compile import compile_cleanly
from tests.planner.test_quantized_products import codes
from tests.support.architecture import require
from tests.support.graphs import check_session, model_of, node, random
from tests.support.launched import launched
from tests.support.plans import plan_for
from tests.support.tiles import DirectTile, with_tile

HALF = np.float16
TOLERANCES = {HALF: 5e-3, np.float32: 5e-3, ml_dtypes.bfloat16: 4e-2}


class Layers:
    """A chain of layers under construction. Each method adds one, on the last one's result."""

    def __init__(self, *shape, dtype=HALF, free=None):
        self.feeds, self.free = {"x": random(*shape, dtype=dtype)}, free and {"x": free}
        self.dtype, self.channels, self.rank = dtype, shape[1], len(shape) - 2
        self.nodes, self.constants, self.last, self.named = [], {}, "x", {"x": ("x", shape[1])}

    def constant(self, value):
        self.constants[name := f"c{len(self.constants)}"] = value
        return name

    def weight(self, *shape, scale=1.0):
        return self.constant(random(*shape, dtype=self.dtype, seed=len(self.constants), scale=scale))

    def then(self, op_type, *others, **attributes):
        inputs = " ".join([self.last, *(self.named.get(x, [x])[0] for x in others)])
        self.last = f"t{len(self.nodes)}"
        self.nodes.append(node(op_type, inputs, self.last, **attributes))
        return self

    def name(self, name):
        self.named[name] = self.last, self.channels
        return self

    def back_to(self, name):
        self.last, self.channels = self.named[name]
        return self

    def conv(self, columns, kernel=1, stride=1, activation="Relu", **attributes):
        kernel = [kernel] * self.rank if isinstance(kernel, int) else kernel
        inputs = self.channels // attributes.get("group", 1)
        weights = self.weight(columns, inputs, *kernel, scale=(inputs * math.prod(kernel)) ** -0.5)
        pads = {} if "auto_pad" in attributes else {"pads": [size // 2 for size in kernel] * 2}
        self.channels = columns
        self.then("Conv", weights, self.weight(columns), **pads | {"strides": [stride] * self.rank} | attributes)
        return self.then(activation) if activation else self

    def depthwise(self, kernel=3, stride=1, **attributes):
        return self.conv(self.channels, kernel, stride, group=self.channels, **attributes)

    def pool(self, op_type, kernel, stride, pad=0, **attributes):
        window = {"kernel_shape": [kernel] * self.rank, "strides": [stride] * self.rank, "pads": [pad] * 2 * self.rank}
        return self.then(op_type, **window, **attributes)

    def scale(self):
        """Adds a map with a constant for each channel."""
        return self.then("Mul", self.weight(self.channels, *[1] * self.rank)).then("Sigmoid")

    def excite(self):
        channels = self.channels
        self.name("excited").then("GlobalAveragePool").conv(8).conv(channels, activation="Sigmoid")
        return self.then("Mul", "excited")

    def upsample(self):
        return self.then("Resize", "-", self.constant(np.float32([1, 1, 2, 2])), mode="nearest")

    def model(self, *outputs):
        names = " ".join([self.last, *(self.named[x][0] for x in outputs)])
        return model_of(self.nodes, self.feeds, self.constants, names, 22, self.free), self.feeds


def features(*shape, **settings):
    """Returns layers whose last result a kernel stores channels last, as one inside a network is."""
    return Layers(*shape, **settings).then("Softmax", axis=1).then("Mul", "x").then("Add", "x").name("features")


def stem(size=19, **settings):
    return Layers(1, 3, size, size + 4, **settings).conv(24, 7, 2).pool("MaxPool", 3, 2, 1)


def inverted_residual(*shape, stride=1, kernel=3, **settings):
    return features(*shape, **settings).conv(40).depthwise(kernel, stride)


def dense_block(*shape):
    layers = features(*shape)
    for _ in range(2):
        layers.name("old").conv(16, 3).name("new").back_to("old").then("Concat", "new", axis=1).channels += 16
    return layers


# By name: the layers, and what the detail of their last direct launch must have.
CHAINS = {
    "3x3": (lambda: features(2, 40, 9, 19).conv(24, 3), ""),
    "uneven": (lambda: features(1, 24, 9, 13).conv(40, (3, 2), strides=[2, 3], pads=[1, 0, 2, 1]), ""),
    "dilated": (lambda: features(1, 16, 11, 12).conv(16, 3, 2, dilations=[2, 3], pads=[2, 1, 0, 3]), ""),
    "odd_channels": (lambda: features(1, 21, 7, 8).conv(3, 3, activation=None), ""),
    "unaligned_columns": (lambda: features(1, 16, 5, 6).conv(70, 2), ""),
    "grouped": (lambda: features(2, 64, 6, 7).conv(48, 3, group=2), ""),
    "residual": (lambda: features(1, 32, 18, 17).conv(32, 3).then("Add", "features"), ""),
    "vocoder": (lambda: features(2, 16, 150).conv(16, 11, dilations=[3], pads=[15, 15]), ""),
    "volume": (lambda: features(1, 16, 4, 5, 6).conv(16, (3, 2, 3), strides=[2, 1, 1]), ""),
    "tf32": (lambda: features(1, 20, 7, 9, dtype=np.float32).conv(20, 3, 2), ""),
    "bfloat16": (lambda: features(1, 16, 7, 9, dtype=ml_dtypes.bfloat16).conv(32, 3), ""),
    "concat": (lambda: dense_block(1, 16, 6, 9).then("GlobalMaxPool"), ""),
    "channels_first": (lambda: Layers(1, 20, 40).conv(32, 7), "computed input"),
    "stem": (lambda: Layers(2, 3, 17, 21).conv(16, 3, 2), "computed input"),
    "stem_stride_1": (lambda: Layers(1, 3, 9, 18).scale().conv(32, 3), "computed input"),
    "stem_tf32": (lambda: Layers(1, 3, 15, 19, dtype=np.float32).conv(16, 5, 2), "computed input"),
    "audio_stem": (lambda: Layers(1, 1, 400).conv(24, 10, 5), ""),
    "preactivation": (lambda: dense_block(1, 24, 6, 9).scale().conv(32), "computed input"),
    "separable": (lambda: features(2, 24, 9, 11).depthwise(3, 2).conv(40), "computed input"),
    "pooled_input": (lambda: features(1, 16, 7, 9).pool("MaxPool", 3, 1, 1).conv(16), "computed input"),
    "upsampled": (lambda: features(1, 16, 5, 6).upsample().conv(16, 3), ""),
    "stem_and_pool": (stem, "computed input, windows of 9"),
    "average_pool": (lambda: features(2, 24, 7, 10).conv(32).pool("AveragePool", 2, 2), "windows of 4"),
    "padded_average": (lambda: features(1, 16, 8, 9).conv(16, 3).pool("AveragePool", 3, 1, 1), "windows of 9"),
    "ceil_mode": (lambda: features(1, 16, 8, 10).conv(16, 3).pool("MaxPool", 3, 2, ceil_mode=1), "windows of 9"),
    "depthwise": (lambda: inverted_residual(2, 16, 9, 17), "windows of 9"),
    "depthwise_strided": (lambda: inverted_residual(1, 24, 13, 12, stride=2, kernel=5), "windows of 25"),
    "depthwise_tf32": (lambda: inverted_residual(1, 16, 6, 7, dtype=np.float32), "windows of 9"),
    "depthwise_1d": (lambda: features(1, 16, 90).conv(58).depthwise(7, dilations=[2]), "windows of 7"),
    "global_pool": (lambda: features(2, 72, 5, 5).conv(40).then("GlobalAveragePool"), "totals"),
    "large_global_pool": (lambda: features(1, 16, 35, 33).conv(16).then("GlobalMaxPool"), "totals"),
    "squeeze": (lambda: inverted_residual(2, 16, 7, 9).excite(), "totals, windows of 9"),
    "excite": (lambda: features(2, 40, 5, 7).conv(24, 3).excite().conv(16), "computed input"),
}


def direct_launches(model, feeds, tier="mma", **options):
    return [
        x for x in plan_for(model, feeds, "sm_90a", tier_limit=tier, **options).launches if x.kernel.family == "direct"
    ]


def check_direct(model, feeds, device, tile=None, **options):
    with (
        with_tile(tile or DirectTile()),
        launched() as kernels,
        onnxgpu.Session(model, device=device, **{"tier": "mma"} | options) as session,
    ):
        outputs = check_session(session, model, feeds, TOLERANCES[feeds["x"].dtype.type])
    assert any(kernel.family == "direct" for kernel in kernels)
    return outputs


QUICK = ("uneven", "stem_and_pool", "squeeze")


@pytest.mark.parametrize("name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in CHAINS])
def test_a_chain_is_right(device, tensor_cores, name):
    require(device, CHAINS[name][0]().dtype)
    check_direct(*CHAINS[name][0]().model(), device)


@pytest.mark.parametrize("name", [x for x in CHAINS if CHAINS[x][1]])
def test_a_chain_is_one_kernel(name):
    build, detail = CHAINS[name]
    with with_tile(DirectTile()):
        assert any(detail in launch.detail for launch in direct_launches(*build().model()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_right_with_any_tile(device, name):
    require(device, CHAINS[name][0]().dtype)
    tile = DirectTile(lambda tiles: choices.Random(name).choice(tiles))
    check_direct(*CHAINS[name][0]().model(), device, tile, tier=None)


def such_that(condition):
    return DirectTile(lambda tiles: next(filter(condition, tiles)))


@pytest.mark.parametrize("name", ["residual", pytest.param("stem_and_pool", marks=pytest.mark.slow)])
def test_on_warpgroups(device, hopper, name):
    require(device, "wgmma")
    tile = such_that(lambda x: x.warps.are_grouped and x.width == 16 and x.warps.slabs > 1)
    check_direct(*CHAINS[name][0]().model(), device, tile, tier=None)


def in_teams(teams, stages):
    return DirectTile(lambda _: Tile(16, 16, Warps(4, 1, 1, 4, 32, 1, True, teams), 2, stages))


@pytest.mark.slow
@pytest.mark.parametrize(("teams", "stages"), [(2, 3), (3, 2)])
def test_persistent_teams_take_several_tiles_each(device, hopper, teams, stages):
    require(device, "wgmma")
    layers = features(3 if device == "host" else 40, 48, 47, 33).conv(80, (3, 2), group=2)
    check_direct(*layers.model(), device, in_teams(teams, stages), tier=None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["3x3", "stem_and_pool"])
def test_on_turing(device, tensor_cores, name):
    check_direct(*CHAINS[name][0]().model(), device, tier="turing")


def test_what_the_pool_reads_is_stored_too_if_others_need_it(device, tensor_cores):
    """The pool drops the last row and column, which must be stored all the same."""
    model, feeds = features(1, 16, 9, 17).conv(16, 3).name("skip").pool("MaxPool", 2, 2).model("skip")
    check_direct(model, feeds, device, such_that(lambda x: x.window_lanes > 1 and x.height % 2 == x.width % 2 == 0))


@pytest.mark.parametrize("dtype", [HALF, pytest.param(ml_dtypes.bfloat16, marks=pytest.mark.slow)])
def test_a_max_pool_compares_pairs_and_keeps_nan(device, tensor_cores, dtype):
    require(device, dtype)
    layers = Layers(1, 16, 11, 13, dtype=dtype).conv(16, 3, activation=None)
    model, feeds = layers.pool("MaxPool", 3, 2, 1, dilations=[1, 2]).model()
    feeds["x"][0, 3, 4, 5] = np.nan
    with with_tile(DirectTile()):
        (launch,) = direct_launches(model, feeds)
    assert "TAKES_PAIRS = true" in launch.kernel.source
    compile_cleanly(launch.kernel)
    assert 0 < np.isnan(check_direct(model, feeds, device)[0]).mean() < 0.5


def quantised_stem(kind=np.int8):
    """Its inputs and scales make every rounding exact."""
    x = np.random.default_rng(0).integers(0, 100, (1, 3, 19, 23)).astype(np.float32)
    constants = {"one": np.float32(1), "zero": kind(0), "step": np.float32(2**10), "w0": np.int8(0)}
    constants |= {"w": codes(np.int8, 64, 3, 7, 7), "v": codes(np.int8, 64, 64, 3, 3), "small": np.float32(2**-10)}
    nodes = [node("DequantizeLinear", "w one w0", "stem"), node("DequantizeLinear", "v small w0", "next")]

    def rounded(x, scale):
        nodes.append(node("QuantizeLinear", f"{x} {scale} zero", f"{x}_codes"))
        nodes.append(node("DequantizeLinear", f"{x}_codes {scale} zero", f"{x}_rounded"))
        return f"{x}_rounded"

    nodes.append(node("Conv", f"{rounded('x', 'one')} stem", "a", strides=[2, 2], pads=[3] * 4))
    nodes.append(node("MaxPool", rounded("a", "step"), "b", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4))
    nodes.append(node("Conv", f"{rounded('b', 'step')} next", "y", pads=[1] * 4))
    return model_of(nodes, {"x": x}, constants), {"x": x}


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "tier"), [(np.int8, "mma"), (np.uint8, "wgmma"), (np.int8, "turing")])
def test_bytes_are_multiplied_exactly(device, hopper, kind, tier):
    require(device, tier)
    model, feeds = quantised_stem(kind)
    tile = such_that(lambda x: x.warps.are_grouped == (tier == "wgmma"))
    with with_tile(tile):
        first, _ = direct_launches(model, feeds, tier)
    assert "computed input, windows of 9" in first.detail and "using Accumulator = int32" in first.kernel.source
    (y,) = check_direct(model, feeds, device, tile, tier=tier)
    np.testing.assert_array_equal(y, evaluate(model, feeds).outputs["y"])


def test_a_nan_in_a_stem_reaches_only_the_windows_that_hold_it(device, tensor_cores):
    model, feeds = Layers(1, 3, 9, 21).conv(16, 3, 2, activation=None).model()
    feeds["x"][0, 1, 4, 10] = np.nan
    (y,) = check_direct(model, feeds, device)
    assert np.isnan(y[0, 0]).sum() == 1


@pytest.mark.slow
def test_one_plan_serves_many_image_sizes(device, tensor_cores):
    layers = Layers(2, 3, 20, 22, free=["n", 3, "h", "w"]).conv(16, 3, 2).depthwise(3, 2, auto_pad="SAME_UPPER")
    model, _ = layers.excite().conv(16).model()
    with with_tile(DirectTile()), onnxgpu.Session(model, device=device, dynamic=["x"], tier="mma") as session:
        for shape in (2, 3, 20, 22), (2, 3, 23, 19), (2, 3, 15, 27):
            check_session(session, model, {"x": random(*shape, dtype=HALF)}, 5e-3)
        assert session.statistics.plans == 1


def test_without_fusion_a_convolution_keeps_to_its_own_work():
    with with_tile(DirectTile()):
        (launch,) = direct_launches(*inverted_residual(1, 16, 9, 9).conv(16, 3).model(), disabled=["fusion"])
    assert "windows" not in launch.detail


def test_tuning_times_both_forms_of_a_convolution_that_has_nothing_fused():
    model, feeds = features(4, 64, 56, 56).conv(64, 3).then("Softmax", axis=1).model()
    launch = plan_for(model, feeds, "sm_90a", tune=True).launches[1]
    assert {x.kernel.family for x in (launch, *launch.variants)} == {"direct", "wgmma"}


def test_weights_that_a_run_computes_stay_with_the_gemm():
    """The direct kernel fetches its weights before earlier kernels have ended."""
    feeds = {"x": random(1, 16, 9, 9, dtype=HALF), "w": random(16, 16, 3, 3, dtype=HALF)}
    with with_tile(DirectTile()):
        assert not direct_launches(model_of([node("Conv", "x w", "y")], feeds), feeds)


@pytest.mark.parametrize(
    ("build", "is_direct"),
    [
        (lambda: features(1, 128, 256, 256).conv(32, 3), True),
        (lambda: stem(224), True),
        (lambda: inverted_residual(32, 16, 112, 112), True),
        (lambda: features(32, 512, 14, 14).conv(512, 3), False),
        (lambda: features(8, 256, 64, 64).conv(256, 3, dilations=[24, 24], pads=[24] * 4), False),
    ],
    ids=["few_columns", "stem", "depthwise", "wide", "large_halo"],
)
def test_the_estimate_chooses(build, is_direct):
    assert bool(direct_launches(*build().conv(32).model(), tier=None)) == is_direct


def test_the_sums_of_a_split_k_are_not_added_up_again_for_each_tile_of_columns():
    model, feeds = features(1, 256, 14, 14).conv(256, 3).conv(1024).then("Softmax", axis=1).model()
    launches = plan_for(model, feeds, "sm_90a", tier_limit="mma").launches
    assert "split-K" in launches[1].detail and [x.kernel.family for x in launches[2:4]] == ["map", "mma"]


def test_a_short_grid_claims_enough_shared_memory_not_to_crowd_a_multiprocessor():
    """That happens only where blocks start while the kernel before them still runs."""
    for arch, fitting in ("sm_90a", {2}), ("sm_80", range(3, 33)):
        (launch,) = (x for x in plan_for(*stem(112).conv(32).model(), arch).launches if "windows" in x.detail)
        assert (target_named(arch).shared_memory + 1024) // (launch.kernel.shared_bytes + 1024) in fitting


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90a"])
def test_large_layers_compile_cleanly(arch):
    model, feeds = stem(224, free=["n", 3, 224, 228]).conv(144).depthwise().excite().conv(64).conv(32, 3).model()
    with with_tile(DirectTile()):
        launches = plan_for(model, feeds, arch, dynamic=[size_name("x", 0)]).launches
    for launch in (x for x in launches if x.kernel.family == "direct"):
        compile_cleanly(launch.kernel, arch)


def test_a_large_stem_has_four_warpgroups_on_each_multiprocessor():
    """Its blocks load, multiply and pool in step, so few warps would leave each of those waiting."""
    layers = Layers(16, 3, 224, 224).conv(64, 7, 2).pool("MaxPool", 3, 2, 1).conv(64)
    launch = direct_launches(*layers.model(), tier=None)[0]
    assert "2wg" in launch.detail
    assert "KERNEL(256, 2)" in launch.kernel.source
    compile_cleanly(launch.kernel)


@pytest.mark.slow
def test_a_stem_on_two_warpgroups(device, hopper):
    require(device, "wgmma")
    tile = DirectTile(lambda _: Tile(17, 29, Warps(8, 1, 1, 2, 64, 2, True), 2, 1, 7, 4))
    layers = Layers(1, 3, 40, 66).conv(64, 7, 2).pool("MaxPool", 3, 2, 1)
    check_direct(*layers.model(), device, tile, tier=None)
