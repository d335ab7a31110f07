"""Tensors that share a buffer: which launches that saves, and that the values stay right."""

import dataclasses
from functools import partial

import numpy as np
import pytest

import onnxgpu
from onnxgpu.devices.toolchain.compilers import Nvrtc
from onnxgpu.errors import IndexOutOfRangeError
from onnxgpu.inspection import inspect
from onnxgpu.ir.expr import index
from onnxgpu.plan.data import TensorMap
from onnxgpu.planner import pipeline
from onnxgpu.planner.schedule import aliasing
from onnxgpu.planner.verifier import InvalidIRError
from onnxgpu.profiling.profile import profile
from tests.bundle.support import check_served, saved
from tests.memory import checked
from tests.support.concat_models import Network, densenet, esrgan, inception, yolo_block
from tests.support.graphs import check, check_session, model_of, node, random
from tests.support.plans import aliasing_seen, plan_for
from tests.support.tiles import implicit_gemms

SHAPE = (2, 16, 5, 6)


def nested_on_two_axes(n):
    return n.conv(n.cat(*(n.cat(n.conv("x", 8), n.conv("x", 8)) for _ in range(2)), axis=3), 8)


def used_twice(n):
    a, b = n.conv("x", 8), n.conv("x", 8)
    return n.conv(n.cat(a, b, a), 8)


def in_unrelated_concats(n):
    a, b, c = (n.conv("x", 8) for _ in range(3))
    return n.add("Add", n.conv(n.cat(a, b), 8), n.conv(n.cat(a, c), 8))


def a_part_of_an_earlier_concat(n):
    a, b, c = (n.conv("x", 8) for _ in range(3))
    return n.add("Add", n.conv(n.cat(a, b, c), 8), n.conv(n.cat(b, c), 8))


def as_an_output(n):
    a = n.conv("x", 16)
    return n.cat(a, n.conv(a, 8))


def unaligned(n):
    a = n.conv("x", 11)
    b = n.conv(a, 13)
    return n.conv(n.cat(a, b, n.conv(b, 9)), 8)


NO_COPIES = {
    "esrgan": esrgan,
    "esrgan of 12": partial(esrgan, blocks=1, growth=12),
    "densenet": densenet,
    "nested densenet": partial(densenet, nests=True),
    **{x.__name__: x for x in (inception, yolo_block, nested_on_two_axes, used_twice, in_unrelated_concats)},
    **{x.__name__: x for x in (a_part_of_an_earlier_concat, as_an_output, unaligned)},
}


def built(build, shape=SHAPE, dtype=np.float32, **options):
    network = Network(shape, dtype)
    return network.model(build(network), **options), network.feeds


def launches_of(model, feeds, **options):
    return inspect(model, feeds, **options).plan.launches


def concat_maps(launches):
    return [x for x in launches if x.kernel == "map" and "Concat" in [node.op_type for node in x.nodes]]


@pytest.mark.parametrize("name", NO_COPIES)
@pytest.mark.parametrize(("arch", "dtype"), [("sm_90a", np.float16), ("sm_80", np.float32)])
@implicit_gemms()
def test_no_launch_copies_for_a_concat(name, arch, dtype):
    options = {"arch": arch, "precision": "fp16"}
    model, feeds = built(NO_COPIES[name], dtype=dtype)
    shared, apart = launches_of(model, feeds, **options), launches_of(model, feeds, disable=["aliasing"], **options)
    assert not concat_maps(shared) and concat_maps(apart)
    assert len(shared) < len(apart) or ("densenet" in name and len(shared) == len(apart))


@pytest.mark.parametrize("name", NO_COPIES)
def test_concats_in_place_are_right(name, device):
    with checked(poison=True, asan=False), aliasing_seen() as kinds:
        check(*built(NO_COPIES[name]), device)
    assert kinds == {"Concat in place"}


@pytest.mark.parametrize("name", ["esrgan of 12", "yolo_block"])
def test_tensor_cores_read_only_their_part_of_a_buffer(name, device, tensor_cores):
    """The rest of the buffer is NaN, which a padded depth would bring into the sums."""
    with checked(poison=True, asan=False):
        check(*built(NO_COPIES[name], (1, 16, 3, 4)), device, 5e-3, precision="fp16")


@pytest.mark.gpu
@pytest.mark.parametrize("name", NO_COPIES)
@pytest.mark.parametrize(
    ("tier", "dtype", "precision", "dynamic"),
    [("wgmma", np.float16, "tf32", ()), ("wgmma", np.float32, "fp16", ("x",)), ("mma", np.float32, "tf32", ())],
)
def test_concats_in_place_on_tensor_cores(name, tier, dtype, precision, dynamic, device):
    model, feeds = built(NO_COPIES[name], (2, 16, 19, 21), dtype, free={"x": ["n", 16, "h", "w"]})
    with (
        checked(poison=True, asan=False),
        onnxgpu.Session(model, device=device, tier=tier, precision=precision, dynamic=dynamic) as session,
    ):
        for each in (feeds, feeds, {"x": random(3, 16, 9, 17, dtype=dtype)})[: 2 + len(dynamic)]:
            check_session(session, model, each, 2e-2)


@implicit_gemms()
def test_tensor_maps_describe_the_slice_and_compile():
    launches = plan_for(*built(yolo_block, dtype=np.float16), "sm_90a").launches
    _, _, half, whole = launches
    half_map, whole_map = (next(x for x in launch.arguments if isinstance(x, TensorMap)) for launch in (half, whole))
    assert half_map.buffer is whole_map.buffer is half.written[0]
    assert [(x.offset.attr, x.extents[0].attr, x.strides[0].attr) for x in (half_map, whole_map)] == [
        (2 * 16, 16, 2 * 48),
        (0, 48, 2 * 48),
    ]
    assert Nvrtc("sm_90a").binaries({half.kernel.source})


def test_free_sizes_along_the_axis_and_across_it(device):
    def build(n):
        a = n.conv("x", 8)
        return n.conv(n.cat(a, n.conv(a, 8), n.conv("x", 8), axis=2), 8)

    model, feeds = built(build, free={"x": ["n", 16, "h", "w"]})
    with aliasing_seen() as kinds, onnxgpu.Session(model, device=device, precision="fp32", dynamic=["x"]) as session:
        for each in (feeds, {"x": random(3, 16, 3, 7)}, feeds):
            check_session(session, model, each)
    assert kinds


def test_an_input_is_copied_once_for_all_concats(device):
    def build(n):
        parts = ["x"]
        for _ in range(3):
            parts.append(n.conv(n.cat(*parts), 8))
        return n.conv(n.cat(*parts), 8)

    model, feeds = built(build)
    (copy,) = concat_maps(launches_of(model, feeds))
    assert copy.nbytes == 2 * feeds["x"].nbytes
    check(model, feeds, device)


def test_a_constant_operand_is_copied_at_each_run(device):
    def build(n):
        n.channels[token := n.weight(2, 8, 5, 6)] = 8
        return n.conv(n.conv(n.cat(token, n.conv("x", 8)), 40), 8)

    model, feeds = built(build)
    with (
        checked(poison=True, asan=False),
        aliasing_seen() as kinds,
        onnxgpu.Session(model, device=device, precision="fp32") as session,
    ):
        check_session(session, model, feeds)
        check_session(session, model, {"x": -feeds["x"]})
    assert kinds


def test_a_concat_that_its_reader_inlines_costs_no_launch():
    """A vision transformer's class token."""
    nodes = [node("MatMul", "x w", "p"), node("Concat", "token p", "c", axis=1), node("Add", "c places", "s")]
    nodes.append(node("LayerNormalization", "s gain", "y"))
    weights = {"w": random(32, 64), "token": random(1, 1, 64), "places": random(1, 17, 64), "gain": random(64)}
    model = model_of(nodes, feeds := {"x": random(1, 16, 32)}, weights)
    assert [x.kernel for x in launches_of(model, feeds)] == ["wgmma", "reduce"]


@implicit_gemms()
def test_a_concat_that_is_split_again_keeps_nothing_from_fusing():
    n = Network(SHAPE, np.float16)
    a, b = (n.conv("x", 8, activation=None) for _ in range(2))
    model = n.model(n.add("Tanh", n.split(n.cat(a, b), 8, 8)[0]), n.add("Neg", b))
    assert [x.kernel for x in launches_of(model, n.feeds)] == ["map", "wgmma"] * 2


def test_an_output_that_is_a_view_and_an_operand_adds_no_launch(device):
    nodes = [node("Softmax", "x", "p"), node("Split", "p widths", "a b", axis=1), node("Concat", "b a", "y", axis=1)]
    model = model_of(nodes, feeds := {"x": random(4, 24)}, {"widths": [8, 16]}, "y b")
    assert len(launches_of(model, feeds)) <= len(launches_of(model, feeds, disable=["aliasing"]))
    check(model, feeds, device)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_an_operand_that_another_product_reads_needs_no_copy(axis):
    nodes = [node("MatMul", "x w", "p"), node("Relu", "p", "r"), node("MatMul", "r w", "q")]
    nodes += [node("Concat", "r q", "c", axis=axis), node("MatMul", "c v", "y")]
    weights = {"w": random(32, 32), "v": random(64 if axis == 2 else 32, 16)}
    model = model_of(nodes, feeds := {"x": random(2, 16, 32)}, weights)
    assert [x.kernel for x in launches_of(model, feeds)] == ["wgmma"] * 3


@implicit_gemms()
def test_layers_of_one_shape_share_a_kernel_and_one_buffer():
    segment = plan_for(*built(partial(densenet, layers=20), dtype=np.float16), "sm_90a")
    assert len({x.written[0] for x in segment.launches if x.kernel.family == "wgmma"}) == 2

    def build(n):
        x = n.conv("x", 16)
        return n.conv(n.cat(*(n.conv(x, 16) for _ in range(4))), 8)

    _, _, _, *later, _ = plan_for(*built(build), "sm_90a").launches
    assert len(later) == 3 and len({x.kernel.source for x in later}) == 1


def test_a_launch_counts_only_its_own_bytes():
    model, feeds = built(densenet, dtype=np.float16)
    shared, apart = ([x.nbytes for x in launches_of(model, feeds, disable=x)] for x in ([], ["aliasing"]))
    assert shared[3:-1] == pytest.approx(apart[3:-1], rel=0.3) and shared[3] == apart[3]


def test_a_float32_model_shares_a_float16_buffer_unless_a_value_may_be_large():
    def joined_bytes(build):
        launches = plan_for(*built(build), "sm_90a", precision="fp16").launches
        return max(buffer.nbytes.attr for x in launches for buffer, _ in x.shares)

    def with_sums(n):
        x = n.conv("x", 8)
        sums = n.add("ReduceSumSquare", n.conv("x", 8), n.constant([0]))
        return n.add("Sqrt", n.cat(x, sums, axis=0)) + " " + n.conv(x, 8)

    assert joined_bytes(densenet) == 2 * (2 * 40 * 3 * 3)
    assert joined_bytes(with_sums) == 4 * (3 * 8 * 5 * 6)


def test_a_fetched_operand_and_its_concat_are_both_right(device):
    n = Network(SHAPE)
    a, b = n.conv("x", 8), n.conv("x", 8)
    joined = n.cat(a, b)
    check(n.model(a, joined, n.conv(n.cat(joined, n.conv(joined, 8)), 8)), n.feeds, device)


def test_a_later_segment_finds_a_concat_and_its_operand(device):
    n = Network(SHAPE)
    a = n.conv("x", 8)
    joined = n.cat(a, n.conv(a, 8))
    found = n.add("NonZero", n.add("Greater", n.conv(joined, 8), n.constant(np.float32(1e9))))
    n.nodes += [node("Size", found, "count"), node("Cast", "count", "zero", to=1)]
    with aliasing_seen() as kinds:
        check(n.model(n.add("Add", a, "zero"), n.add("Add", joined, "zero")), n.feeds, device)
    assert kinds


def test_a_bundle_holds_the_plan(device, tmp_path):
    model, feeds = built(yolo_block)
    check_served(saved(tmp_path / "block.ogpu", model, device, feeds), model, device, feeds)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(("widths", "copies"), [((16, 24), 0), ((16, 21), 0), ((13, 24), 1)])
@implicit_gemms()
def test_a_slice_is_a_products_operand_unless_it_is_unaligned(arch, widths, copies):
    n = Network(SHAPE, np.float16)
    model = n.model(*(n.conv(x, 8) for x in n.split(n.conv("x", sum(widths)), *widths)))
    assert [x.kernel for x in launches_of(model, n.feeds, arch=arch)].count("map") == 1 + copies


# Each takes the data `d` and the updates `u`, of shapes [2, 8, 16] and [2, 2, 16].
ROWS = np.array([[[0, 5], [0, -2]], [[1, 0], [1, 3]]])
REPEATED = np.broadcast_to(np.array([6, 6])[:, None], (2, 2, 16))
SCATTERS = {
    "nd": ("ScatterND", "d i u", ROWS, {}),
    "nd, last wins": ("ScatterND", "d i u", ROWS * [1, 0], {}),
    "elements, add": ("ScatterElements", "d i u", REPEATED, {"axis": 1, "reduction": "add"}),
    "cache": ("TensorScatter", "d u i", np.array([6, 0]), {}),
    "ring": ("TensorScatter", "d u i", np.array([7, 11]), {"mode": "circular"}),
    "integers": ("ScatterElements", "d i u", REPEATED, {"axis": 1, "reduction": "add"}),
}


def scattering(name, data=None, after=(), outputs="y"):
    """The updates come from the data through another kernel, so the scatter cannot be fused into its producer."""
    op_type, inputs, indices, attributes = SCATTERS[name]
    nodes = [
        *(data if data is not None else [node("MatMul", "x w", "d")]),
        node("CumSum", "d one", "sums"),
        node("Slice", "sums six eight one", "u"),
        node(op_type, inputs, "y", **attributes),
        *after,
    ]
    feeds = {"x": random(2, 8, 16, scale=9).astype(np.int32 if name == "integers" else np.float32), "i": indices.copy()}
    numbers = {"one": [1], "six": [6], "eight": [8], "w": random(16, 16).astype(feeds["x"].dtype)}
    return model_of(nodes, feeds, numbers, outputs, opset=24), feeds


@pytest.mark.parametrize("name", SCATTERS)
def test_a_scatter_updates_a_dead_operand_in_place(name, device):
    model, feeds = scattering(name)
    last = launches_of(model, feeds)[-1]
    assert last.kernel == "scatter" and last.detail == "64 points"
    with aliasing_seen() as kinds, onnxgpu.Session(model, device=device, precision="fp32") as session:
        for _ in range(2):
            check_session(session, model, feeds)
    assert kinds == {"in-place update"}


LIVE = {
    "an output": {"data": [node("MatMul", "x w", "p"), node("Abs", "p", "d")], "outputs": "y d"},
    "read later": {"after": [node("CumSum", "y one", "z"), node("Add", "z d", "v")], "outputs": "y v"},
    "an input": {"data": [node("Identity", "x", "d")]},
    "read by a later segment": {
        "after": [node("NonZero", "y", "n"), node("Transpose", "n", "n_t"), node("GatherND", "d n_t", "v")],
        "outputs": "v",
    },
}


@pytest.mark.parametrize("name", ["nd", "integers"])
@pytest.mark.parametrize("why", LIVE)
def test_a_live_operand_is_left_alone(name, why, device):
    model, feeds = scattering(name, **LIVE[why])
    with aliasing_seen() as kinds:
        check(model, feeds, device)
    assert not kinds


def test_an_operand_that_the_update_reads_elsewhere_is_left_alone(device):
    nodes = [node("CumSum", "x one", "d"), node("Slice", "d one three one", "u"), node("TensorScatter", "d u i", "y")]
    feeds = {"x": random(2, 8, 16), "i": np.array([2, 0])}
    with aliasing_seen() as kinds:
        check(model_of(nodes, feeds, {"one": [1], "three": [3]}, opset=24), feeds, device)
    assert not kinds


def test_an_update_in_place_reports_an_index_out_of_range(device):
    model, feeds = scattering("cache")
    with (
        checked(poison=False, asan=device == "host"),
        onnxgpu.Session(model, device=device, precision="fp32") as session,
    ):
        with pytest.raises(IndexOutOfRangeError):
            session.run(None, feeds | {"i": np.array([0, 7])})
        check_session(session, model, feeds)


def test_replays_for_profiling_and_tuning_do_not_add_up(device):
    model, feeds = scattering("integers")
    with onnxgpu.Session(model, device=device, tune=True) as session:
        profile(session, feeds)
        check_session(session, model, feeds)


def test_the_verifier_finds_an_overwritten_value_that_is_live(monkeypatch):
    def forgetting_outputs(ir):
        destinations, ir.destinations = ir.destinations, ir.graph.roots[:1]
        aliasing.share_buffers(ir)
        ir.destinations = destinations

    monkeypatch.setitem(pipeline.PASSES, "aliasing", forgetting_outputs)
    with pytest.raises(InvalidIRError, match=r"'aliasing', .* overwritten while it is still live"):
        plan_for(*scattering("nd", **LIVE["an output"]), "sm_80")


def test_the_verifier_finds_an_operand_in_the_wrong_place(monkeypatch):
    def all_at_the_start(ir):
        aliasing.share_buffers(ir)
        ir.aliases.update({x: dataclasses.replace(at, start=index(0)) for x, at in ir.aliases.items()})

    monkeypatch.setitem(pipeline.PASSES, "aliasing", all_at_the_start)
    with pytest.raises(InvalidIRError, match="is not in its place"):
        plan_for(*built(inception), "sm_80")
