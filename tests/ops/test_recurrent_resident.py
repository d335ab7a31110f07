"""Recurrent layers with resident weights, in one block and across a cluster. The host device emulates both."""

import dataclasses
import re

import ml_dtypes
import numpy as np
import pytest

from onnxgpu.devices.toolchain.compilers import Nvrtc
from onnxgpu.ops.recurrent import resident_tiles
from onnxgpu.validation.reference import evaluate, evaluate_with_onnxruntime
from tests.ops.lone_node import Fixed
from tests.ops.single_node import Single, either, seeds
from tests.ops.test_recurrent_layers import GATES, layer
from tests.support.architecture import require
from tests.support.graphs import assert_same, check_session, random, relative_error
from tests.support.launched import kinds_of, launched
from tests.support.plans import plan_for
from tests.support.tiles import recurrent_tile
from tests.validation.reference.support import Draw, i32

CELLS = {"RNN": {}, "LSTM": {}, "GRU": {"linear_before_reset": 0}, "GRU-late": {"linear_before_reset": 1}}
every_cell = pytest.mark.parametrize("cell", CELLS)


def drawn(draw, cell, dtype, **sizes):
    operands, attributes = layer(draw, cell.removesuffix("-late"), **sizes)
    typed = [x.astype(dtype) if x is not None and x.dtype == np.float32 else x for x in operands]
    return Single(
        cell.removesuffix("-late"), typed[0], *(either(draw, x) for x in typed[1:]), **attributes | CELLS[cell]
    )


def plain(op_type, steps, batch, width, dtype=np.float16, directions=2, lengths=None, **attributes):
    rows = GATES[op_type] * width
    weights = [Fixed(random(directions, rows, n, dtype=dtype, scale=n**-0.5)) for n in (8, width)]
    attributes |= {"hidden_size": width, "direction": "bidirectional" if directions == 2 else "forward"}
    bias = Fixed(random(directions, 2 * rows, dtype=dtype, scale=0.3))
    return Single(op_type, random(steps, batch, 8, dtype=dtype), *weights, bias, lengths, outputs="y h", **attributes)


def check(case, device, variant, roundings=3, oracle=evaluate, **options):
    """The error may be that of a few roundings of an operand, on average, and no element may be far off."""
    unit = 2.0 ** (-8 if case.feeds["x0"].dtype == ml_dtypes.bfloat16 else -11)
    with launched() as kernels, case.session(device, precision="tf32", **options) as session:
        outputs = session.run(None, case.feeds)
    for got, want in zip(outputs, oracle(case.model, case.feeds).outputs.values(), strict=True):
        assert relative_error(got, want) < roundings * unit
        assert_same(got, np.asarray(want), 16 * roundings * unit)
    assert f"recurrent ({variant})" in set().union(*map(kinds_of, kernels))


@seeds(1)
@every_cell
def test_options_across_a_cluster(device, hopper, cell, seed):
    require(device, "clusters")
    draw = Draw(seed + len(cell))
    case = drawn(
        draw, cell, draw.pick(np.float16, np.float32), steps=5, batch=draw.pick(2, 11), width=draw.pick(41, 90)
    )
    with recurrent_tile(units=draw.pick(16, 32), parts=draw.pick(1, 2, 3)):
        check(case, device, "cluster")


@pytest.mark.parametrize(("cell", "tier"), [("LSTM", "mma"), ("GRU", "turing")])
def test_options_in_one_block(device, tensor_cores, cell, tier):
    with recurrent_tile(units=48, parts=2):
        check(drawn(Draw(5), cell, np.float16, batch=19, width=37), device, "resident", tier=tier)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op_type", "attributes"),
    [
        ("RNN", {"activations": ["Relu", "Softsign"]}),
        ("GRU", {"linear_before_reset": 0, "clip": 1.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("LSTM", {"input_forget": 1}),
    ],
)
def test_against_onnxruntime(device, hopper, op_type, attributes):
    require(device, "clusters")
    case = plain(op_type, 12, 5, 72, np.float32, lengths=i32([12, 3, 0, 7, 1]), **attributes)
    with recurrent_tile(units=32):
        check(case, device, "cluster", oracle=evaluate_with_onnxruntime)


@pytest.mark.parametrize(
    ("op_type", "dtype"), [("LSTM", np.float32), pytest.param("GRU", ml_dtypes.bfloat16, marks=pytest.mark.slow)]
)
def test_weights_in_registers_in_shared_memory_and_in_l2(device, hopper, op_type, dtype):
    require(device, "clusters")
    with recurrent_tile(units=128, parts=1):
        check(plain(op_type, 3, 1, 380 * 4 // np.dtype(dtype).itemsize, dtype, 1), device, "streamed")


def test_one_plan_serves_batches_beyond_what_its_clusters_hold(device, hopper):
    require(device, "clusters")
    case = plain("LSTM", 3, 3, 40)
    with recurrent_tile(units=16), case.session(device) as session:
        counts = []
        for steps, batch in (3, 3), (2, 2), (4, 1), (2, 70 if device == "host" else 700), (5, 9):
            check_session(session, case.model, {"x0": random(steps, batch, 8, dtype=np.float16)})
            counts.append(session.statistics.plans)
    assert counts[-1] <= counts[1] + 1


@pytest.mark.parametrize("cell", ["GRU", pytest.param("LSTM", marks=pytest.mark.slow)])
def test_exact_float32_stays_exact(device, hopper, cell):
    require(device, "clusters")
    with recurrent_tile(units=32, parts=2, rows=3), launched() as kernels:
        drawn(Draw(7), cell, np.float32, steps=6, batch=8, width=75).check(device, 2e-5)
    assert {"recurrent (exact)", "recurrent (cluster)"} <= set().union(*map(kinds_of, kernels))


@pytest.mark.parametrize(
    ("cell", "dtype", "width"),
    [
        ("LSTM", np.float16, 72),
        ("GRU-late", np.float32, 41),
        pytest.param("RNN", np.float16, 90, marks=pytest.mark.slow),
    ],
)
def test_a_launch_for_each_step(device, tensor_cores, cell, dtype, width):
    with recurrent_tile(is_stepwise=True, units=16, parts=2, rows=8):
        check(drawn(Draw(width), cell, dtype, steps=5, batch=11, width=width), device, "stepwise")


def test_launches_beyond_a_free_number_of_steps_keep_the_states(device, tensor_cores):
    case = plain("LSTM", 3, 3, 40)
    with recurrent_tile(is_stepwise=True, units=16), case.session(device) as session:
        for steps, batch in (3, 3), (2, 2), (12, 2), (13, 9):
            check_session(session, case.model, {"x0": random(steps, batch, 8, dtype=np.float16)})


@pytest.mark.slow
def test_steps_with_lengths_against_onnxruntime(device, tensor_cores):
    case = plain("LSTM", 12, 5, 72, np.float32, lengths=i32([12, 3, 0, 7, 1]))
    with recurrent_tile(is_stepwise=True, units=32):
        check(case, device, "stepwise", oracle=evaluate_with_onnxruntime)


@pytest.mark.parametrize(
    ("arch", "width", "launches"), [("sm_90a", 512, 1), ("sm_90a", 2048, 7), ("sm_86", 128, 1), ("sm_86", 512, 7)]
)
def test_only_wide_layers_take_a_launch_for_each_step(arch, width, launches):
    case = plain("LSTM", 7, 2, width, directions=1)
    assert sum(x.kernel.family == "recurrent" for x in plan_for(case.model, case.feeds, arch).launches) == launches


@pytest.mark.slow
def test_a_cluster_of_16_blocks(device, hopper):
    require(device, "clusters")
    with recurrent_tile(units=16):
        check(plain("GRU", 3, 2, 250, directions=1), device, "cluster")


@pytest.mark.slow
def test_nan_stays_in_its_own_sequence(device, hopper):
    require(device, "clusters")
    case = plain("GRU", 4, 3, 20, directions=1)
    case.feeds["x0"][2, 1, 0] = np.nan
    with recurrent_tile(units=16, rows=8, resident_clusters=1):
        y, _ = case.run(device)
    assert np.isnan(y).any(axis=(1, 3)).tolist() == [[False] * 3] * 2 + [[False, True, False]] * 2


def recurrent_kernel(case, arch, **options):
    launches = plan_for(case.model, case.feeds, arch, **options).launches
    return next(x.kernel for x in launches if x.kernel.family == "recurrent")


@pytest.mark.parametrize(
    ("dtype", "arch", "precision", "width", "element"),
    [
        (np.float32, "sm_90a", "tf32", 64, "float"),
        (np.float32, "sm_90a", "fp16", 64, "float16"),
        (np.float32, "sm_90a", "fp32", 64, "exact"),
        (np.float64, "sm_90a", "tf32", 64, None),
        (np.float32, "sm_75", "tf32", 64, "exact"),
        (np.float16, "sm_75", "tf32", 64, "float16"),
        (np.float16, "sm_70", "tf32", 64, None),
        (np.float16, "sm_86", "tf32", 300, "float16"),
    ],
)
def test_tensor_cores_take_only_what_the_precision_and_the_gpu_allow(dtype, arch, precision, width, element):
    source = recurrent_kernel(plain("LSTM", 3, 2, width, dtype), arch, precision=precision).source
    found = "exact" if "IS_EXACT = true" in source else next(iter(re.findall(r"using Element = (\w+)", source)), None)
    assert found == element


@pytest.mark.slow
@pytest.mark.parametrize(
    ("op_type", "batch", "width", "dtype", "arch"),
    [
        ("LSTM", 8, 512, np.float16, "sm_90a"),
        ("LSTM", 200, 320, np.float32, "sm_90a"),
        ("GRU", 1, 1024, np.float16, "sm_120"),
        ("RNN", 64, 256, np.float32, "sm_86"),
        ("LSTM", 4, 128, np.float16, "sm_75"),
        ("LSTM", 32, 2048, np.float16, "sm_90a"),
        ("LSTM", 1, 1024, np.float32, "sm_86"),
        ("LSTM", 100, 128, np.float32, "sm_75"),
    ],
)
def test_no_weights_are_spilled(op_type, batch, width, dtype, arch):
    kernel = recurrent_kernel(plain(op_type, 3, batch, width, dtype), arch)
    assert " 0 bytes spill stores" in Nvrtc(arch, ["--ptxas-options=-v"]).compile(kernel.source)[1]


def test_every_tile_places_each_slice_once_and_within_its_memory():
    work = resident_tiles.Workload(0, 4, 1, 2, 40, True, 2, False, 227 << 10, 132, 8)
    for width, gates, itemsize in zip(range(1, 2048, 29), [1, 3, 4] * 24, [2, 4] * 36, strict=False):
        tiles = resident_tiles.tiles_for(dataclasses.replace(work, width=width, gates=gates, itemsize=itemsize))
        assert tiles
        for tile in tiles:
            in_registers, in_shared, in_flight = tile.placement
            streamed = tile.slices - in_registers - in_shared
            assert min(in_registers, in_shared, streamed) >= 0 and streamed % in_flight == 0
            assert tile.shared_bytes <= work.shared_bytes


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cell", "batch", "width", "dtype"),
    [
        ("LSTM", 8, 512, np.float16),
        ("LSTM", 150, 200, np.float32),
        ("GRU", 1, 1100, np.float16),
        ("GRU-late", 37, 384, np.float32),
        ("RNN", 300, 64, np.float16),
        ("LSTM", 9, 1500, np.float16),
    ],
)
def test_many_clusters_and_steps(device, cell, batch, width, dtype):
    if width > 64:
        require(device, "clusters")
    check(
        drawn(Draw(width), cell, dtype, steps=40, batch=batch, width=width, direction="bidirectional"),
        device,
        "resident",
    )
