"""Norms and other reductions whose rows are shared by blocks, against NumPy in float64."""

import numpy as np
import pytest

import onnxgpu
from onnxgpu.codegen.shared_rows import held
from onnxgpu.ir.traverse import Evaluator
from onnxgpu.planner.planner import size_name
from tests.support.architecture import require
from tests.support.graphs import assert_same, check, check_session, model_of, node, random
from tests.support.launched import launched
from tests.support.plans import plan_for
from tests.support.tiles import implicit_gemms


def group_norm(shape, groups, dtype=np.float32, spelling="exported", is_channels_last=True, is_free=False):
    """The input is in the layout that is asked for, and the output, after a SiLU, too."""
    channels = shape[-1 if is_channels_last else 1]
    constants = {"gamma": random(channels, dtype=dtype), "beta": random(channels, dtype=dtype, seed=1)}
    if spelling == "exported":
        constants = {name: x.reshape(-1, 1, 1) for name, x in constants.items()}
        constants |= {
            "groups": np.array([0, groups, -1]),
            "one": np.ones(groups, dtype),
            "zero": np.zeros(groups, dtype),
        }
        norm = [
            node("Reshape", "map groups", "grouped"),
            node("InstanceNormalization", "grouped one zero", "standard"),
            node("Shape", "map", "shape"),
            node("Reshape", "standard shape", "back"),
            node("Mul", "back gamma", "scaled"),
            node("Add", "scaled beta", "normal"),
        ]
    else:
        norm = [node("GroupNormalization", "map gamma beta", "normal", num_groups=groups)]
    there, back = ([0, 3, 1, 2], [0, 2, 3, 1]) if is_channels_last else ([0, 1, 2, 3],) * 2
    nodes = [
        node("Transpose", "x", "map", perm=there),
        *norm,
        node("Sigmoid", "normal", "gate"),
        node("Mul", "normal gate", "active"),
        node("Transpose", "active", "y", perm=back),
    ]
    free = {"x": ["images", "height", "width", channels]} if is_free else None

    def expected(x):
        grouped = x.astype(float).transpose(there).reshape(len(x), groups, -1)
        standard = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(grouped.var(2, keepdims=True) + 1e-5)
        gamma, beta = (constants[name].astype(float).reshape(-1, 1, 1) for name in ("gamma", "beta"))
        normal = standard.reshape(x.transpose(there).shape) * gamma + beta
        return (normal / (1 + np.exp(-normal))).transpose(back).astype(dtype)

    return model_of(nodes, {"x": np.empty(shape, dtype)}, constants, free=free), expected


@pytest.fixture
def in_chunks(monkeypatch):
    """No rows are held in registers, as if they were too long for that."""
    monkeypatch.setattr(held, "MOST_TURNS", 0)


@pytest.fixture(params=["in_chunks", "hopper"])
def either_way(request):
    request.getfixturevalue(request.param)


NORMS = {
    "groups of 10": ((2, 37, 41, 80), 8, np.float16),
    "groups of 3, in one launch": ((2, 5, 7, 12), 4, np.float32, "operator"),
    "one group": ((1, 41, 43, 24), 1, np.float16),
    "instances": ((2, 70, 61, 16), 16, np.float16),
    "channels first": ((1, 6, 190, 181), 3, np.float32, "exported", False),
    "wide groups": ((1, 5, 9, 2 * 1032), 2, np.float16),
    "doubles": ((1, 70, 61, 6), 2, np.float64),
}


@pytest.mark.parametrize("name", NORMS)
def test_a_group_norm_with_its_activation_takes_two_launches_at_most(device, in_chunks, name):
    (shape, _, dtype, *_), (model, expected) = NORMS[name], group_norm(*NORMS[name])
    x = random(*shape, dtype=dtype) + dtype(3)
    with onnxgpu.Session(model, device=device) as session:
        assert_same(session.run(None, {"x": x})[0], expected(x), 1e-9 if dtype is np.float64 else None)
        assert session.statistics.launches == (1 if "one launch" in name else 2)
    assert all("shared_rows" in launch.kernel.source for launch in plan_for(model, {"x": x}, "host").launches)


HELD = {
    "spare threads": (1, (2, 5, 7, 12), 4, np.float32, "operator"),
    "more rows than a warp": (1, (8, 9, 9, 148), 74, np.float16),
    "one group": (1, (9, 13, 11, 24), 1, np.float16),
    "a ragged turn": (4, (2, 37, 41, 80), 8, np.float16),
    "instances": (8, (2, 70, 61, 8), 8, np.float16),
    "channels first": (8, (1, 2, 190, 182), 1, np.float32, "exported", False),
    "two blocks": (2, (4, 40, 40, 16), 2, np.float16),
    "doubles": (8, (1, 70, 61, 6), 2, np.float64),
}


@pytest.mark.parametrize("name", HELD)
def test_a_group_norm_that_fits_the_registers_takes_one_launch(device, hopper, name):
    cluster, *settings = HELD[name]
    if cluster > 1:
        require(device, "wgmma")
    (shape, _, dtype, *_), (model, expected) = settings, group_norm(*settings)
    x = random(*shape, dtype=dtype) + dtype(3)
    with launched() as kernels, onnxgpu.Session(model, device=device) as session:
        assert_same(session.run(None, {"x": x})[0], expected(x), 1e-9 if dtype is np.float64 else None)
    (kernel,) = (x for x in kernels if x.family == "reduce")
    assert "HeldRows" in kernel.source and (device != "host" or kernel.cluster == cluster)


@pytest.mark.parametrize(("side", "channels", "groups"), [(16, 80, 4), (96, 160, 8), (32, 64, 1)])
def test_a_transpose_after_a_group_norm_moves_whole_vectors(side, channels, groups):
    model, _ = group_norm((2, side, side, channels), groups, np.float16)
    for launch in plan_for(model, {"x": np.empty((2, side, side, channels), np.float16)}, "sm_90a").launches:
        assert "load<1>" not in launch.kernel.source and "store<1>" not in launch.kernel.source


def test_held_rows_take_any_number_of_images(device, hopper):
    model, expected = group_norm((1, 41, 43, 40), 4, np.float16)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "images"
    with onnxgpu.Session(model, device=device, dynamic="images") as session:
        for images in 3, 2, 5:
            x = random(images, 41, 43, 40, dtype=np.float16)
            assert_same(session.run(None, {"x": x})[0], expected(x))
        assert session.statistics.plans == 1


def test_held_rows_give_their_statistics_and_add_a_residual(device, hopper):
    feeds = {"x": random(2, 70, 71, 4), "skip": random(2, 70, 71, 4, seed=1)}
    nodes = [
        node("ReduceMean", "x axes", "mean"),
        node("Sub", "x mean", "centred"),
        node("Mul", "centred centred", "s"),
    ]
    nodes += [
        node("ReduceMean", "s axes", "variance"),
        node("Div", "centred variance", "n"),
        node("Add", "n skip", "y"),
    ]
    model = model_of(nodes, feeds, {"axes": [1, 2]}, "y mean variance")
    assert ["HeldRows" in x.kernel.source for x in plan_for(model, feeds, "sm_90a").launches] == [True]
    check(model, feeds, device)


@pytest.mark.parametrize("side", [8, 32, 90])
def test_a_small_grid_leaves_no_room_for_its_blocks_to_crowd(side):
    model, _ = group_norm((1, side, side, 160), 32, np.float16)
    feeds = {"x": np.empty((1, side, side, 160), np.float16)}
    first = plan_for(model, feeds, "sm_90a").launches[0]
    share = -(-first.blocks.attr // 132)
    assert first.kernel.shared_bytes * share < 227 * 1024 < (first.kernel.shared_bytes + 16 * 1024) * (share + 1)
    assert plan_for(model, feeds, "sm_86").launches[0].kernel.shared_bytes == 0


def test_merged_patches_are_short_rows(device):
    feeds = {"x": random(2, 6, 2, 5, 2, 32, dtype=np.float16)}
    nodes = [node("Transpose", "x", "t", perm=[0, 1, 3, 2, 4, 5]), node("Reshape", "t shape", "merged")]
    constants = {"shape": [2, 30, 128], "gain": random(128, dtype=np.float16)}
    model = model_of([*nodes, node("LayerNormalization", "merged gain", "y")], feeds, constants)
    (launch,) = plan_for(model, feeds, "sm_90a").launches
    assert launch.detail.endswith("16 thread(s) a row") and "load<1>" not in launch.kernel.source
    check(model, feeds, device)


def test_free_sizes_need_one_plan_for_small_maps_and_one_for_large_ones(device):
    model, expected = group_norm((1, 1, 1, 12), 4, is_free=True)
    with onnxgpu.Session(model, device=device, dynamic="x") as session:
        for shape in (2, 64, 80), (3, 7, 9), (2, 67, 71), (2, 30, 5), (3, 175, 66):
            x = random(*shape, 12)
            assert_same(session.run(None, {"x": x})[0], expected(x))
        assert session.statistics.plans == 2


def test_a_large_mean_and_a_wild_first_pixel_cost_no_digits(device, either_way):
    model, expected = group_norm((1, 120, 131, 8), 2)
    far, wild = random(1, 120, 131, 8) + np.float32(3000), random(1, 120, 131, 8)
    wild[0, 0, 0] = 1e4
    with onnxgpu.Session(model, device=device) as session:
        assert_same(session.run(None, {"x": far})[0], expected(far), 2e-3)  # float32 holds 3000 to 1e-4
        assert_same(session.run(None, {"x": wild})[0], expected(wild))


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_spoils_its_own_group_only(device, either_way, special):
    model, _ = group_norm((1, 120, 131, 8), 2)
    x = random(1, 120, 131, 8)
    x[0, 77, 5, 6] = special
    with onnxgpu.Session(model, device=device) as session:
        (y,) = session.run(None, {"x": x})
    assert np.isnan(y[..., 4:]).all() and np.isfinite(y[..., :4]).all()


LONG = {
    "softmax": ([node("Softmax", "x", "y")], (2, 70_001), 3),
    "position": ([node("ArgMax", "x", "y", axis=1, select_last_index=1)], (3, 70_004), 2),
    "columns": ([node("ArgMin", "x", "y", axis=0)], (9000, 21), 2),
    "pool": ([node("Transpose", "x", "map", perm=[0, 3, 1, 2]), node("GlobalMaxPool", "map", "y")], (2, 70, 71, 12), 2),
    "quantising": (
        [node("DynamicQuantizeLinear", "x", "codes scale zero"), node("Identity", "scale", "y")],
        (300, 301),
        2,
    ),
}


@pytest.mark.parametrize("name", LONG)
def test_other_long_reductions(device, in_chunks, name):
    nodes, shape, launches = LONG[name]
    feeds = {"x": random(*shape).round(1)}  # with ties
    model = model_of(nodes, feeds)
    with onnxgpu.Session(model, device=device) as session:
        check_session(session, model, feeds)
        assert session.statistics.launches == launches


@pytest.mark.parametrize("name", ["position", "pool", "quantising"])
def test_other_reductions_that_a_cluster_holds(device, hopper, name):
    require(device, "wgmma")
    nodes, shape, _ = LONG[name]
    feeds = {"x": random(*shape).round(1)}
    model = model_of(nodes, feeds)
    with onnxgpu.Session(model, device=device) as session:
        check_session(session, model, feeds)
        assert session.statistics.launches == 1


@pytest.mark.parametrize("is_free", [False, True])
@pytest.mark.parametrize(("channels", "groups"), [(320, 32), (128, 1), (64, 64)])
@implicit_gemms()
def test_between_convolutions_a_norm_fills_the_gpu_with_wide_accesses(channels, groups, is_free):
    model, _ = group_norm((2, channels, 128, 128), groups, np.float16, is_channels_last=False)
    weights = model_of([], {}, {"w": np.ones((channels, channels, 1, 1), np.float16)}, outputs="").graph.initializer
    model.graph.initializer.extend(weights)
    model.graph.node[0].CopyFrom(node("Conv", "x w", "map"))
    model.graph.node[-1].CopyFrom(node("Conv", "active w", "y"))
    feeds, dynamic = {"x": np.empty((2, channels, 128, 128), np.float16)}, [size_name("x", i) for i in (0, 2, 3)]
    launches = plan_for(model, feeds, "sm_90a", dynamic=dynamic * is_free).launches
    assert [x.kernel.family for x in launches][-4:] == ["wgmma", "reduce", "reduce", "wgmma"]
    for launch in launches[-3:-1]:
        assert Evaluator(dict(zip(dynamic, (2, 128, 128), strict=True))).integer(launch.blocks) >= 256
        assert "store<1>" not in launch.kernel.source and (
            "load<8>" in launch.kernel.source or "load<4>" in launch.kernel.source
        )


@pytest.mark.parametrize("is_plain", [True, False])
def test_a_groups_statistics_and_parameters_stay_out_of_the_loop(device, either_way, is_plain):
    feeds = {"x": random(1, 8, 40, 40, dtype=np.float16)}
    constants = {"w": random(40, 8, 1, 1, dtype=np.float16), "groups": [1, 4, -1], "image": [1, 40, 40, 40]}
    constants |= {"scale": np.float16([1, 1, 1, 1 if is_plain else 2]), "bias": np.float16([0, 0, not is_plain, 0])}
    nodes = [node("Conv", "x w", "c"), node("Reshape", "c groups", "g")]
    nodes += [node("InstanceNormalization", "g scale bias", "n"), node("Reshape", "n image", "y")]
    model = model_of(nodes, feeds, constants)
    source = plan_for(model, feeds, "sm_90a").launches[-1].kernel.source
    before, _, loop = source.rpartition("for (int turn" if "HeldRows" in source else "while (")
    assert "load<1>" not in loop
    assert "op_div" not in loop
    assert ("load<1>" not in before) == is_plain
    check(model, feeds, device)
