"""Norms and other reductions whose rows are shared by blocks, against NumPy in float64."""

import numpy as np
import pytest

import onnxgpu
from onnxgpu.ir.traverse import Evaluator
from onnxgpu.planner.planner import size_name
from tests.support.graphs import assert_same, check, check_session, model_of, node, random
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
def test_a_group_norm_with_its_activation_takes_two_launches_at_most(device, name):
    (shape, _, dtype, *_), (model, expected) = NORMS[name], group_norm(*NORMS[name])
    x = random(*shape, dtype=dtype) + dtype(3)
    with onnxgpu.Session(model, device=device) as session:
        assert_same(session.run(None, {"x": x})[0], expected(x), 1e-9 if dtype is np.float64 else None)
        assert session.statistics.launches == (1 if "one launch" in name else 2)
    assert all("shared_rows" in launch.kernel.source for launch in plan_for(model, {"x": x}, "host").launches)


def test_free_sizes_need_one_plan_for_small_maps_and_one_for_large_ones(device):
    model, expected = group_norm((1, 1, 1, 12), 4, is_free=True)
    with onnxgpu.Session(model, device=device, dynamic="x") as session:
        for shape in (2, 64, 80), (3, 7, 9), (2, 67, 71), (2, 30, 5), (3, 175, 66):
            x = random(*shape, 12)
            assert_same(session.run(None, {"x": x})[0], expected(x))
        assert session.statistics.plans == 2


def test_a_large_mean_and_a_wild_first_pixel_cost_no_digits(device):
    model, expected = group_norm((1, 120, 131, 8), 2)
    far, wild = random(1, 120, 131, 8) + np.float32(3000), random(1, 120, 131, 8)
    wild[0, 0, 0] = 1e4
    with onnxgpu.Session(model, device=device) as session:
        assert_same(session.run(None, {"x": far})[0], expected(far), 2e-3)  # float32 holds 3000 to 1e-4
        assert_same(session.run(None, {"x": wild})[0], expected(wild))


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_spoils_its_own_group_only(device, special):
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
def test_other_long_reductions(device, name):
    nodes, shape, launches = LONG[name]
    feeds = {"x": random(*shape).round(1)}  # with ties
    model = model_of(nodes, feeds)
    with onnxgpu.Session(model, device=device) as session:
        check_session(session, model, feeds)
        assert session.statistics.launches == launches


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
def test_a_groups_statistics_and_parameters_stay_out_of_the_loop(device, is_plain):
    feeds = {"x": random(1, 8, 40, 40, dtype=np.float16)}
    constants = {"w": random(40, 8, 1, 1, dtype=np.float16), "groups": [1, 4, -1], "image": [1, 40, 40, 40]}
    constants |= {"scale": np.float16([1, 1, 1, 1 if is_plain else 2]), "bias": np.float16([0, 0, not is_plain, 0])}
    nodes = [node("Conv", "x w", "c"), node("Reshape", "c groups", "g")]
    nodes += [node("InstanceNormalization", "g scale bias", "n"), node("Reshape", "n image", "y")]
    model = model_of(nodes, feeds, constants)
    before, _, loop = plan_for(model, feeds, "sm_90a").launches[-1].kernel.source.rpartition("while (")
    assert "load<1>" not in loop
    assert "op_div" not in loop
    assert ("load<1>" not in before) == is_plain
    check(model, feeds, device)
