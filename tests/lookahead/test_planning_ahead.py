"""New sizes find their plans and kernels ready, and the background never gets in a program's way."""

import dataclasses
import logging
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxgpu
from onnxgpu.ir.dtypes import FLOAT32
from onnxgpu.lookahead import channel, courier
from onnxgpu.lookahead.channel import Channel
from onnxgpu.plan.options import HOST, Options, target_named
from onnxgpu.planner.planner import Feed, Planner, size_name
from onnxgpu.profiling.profile import profile
from tests.support.graphs import check_session, model_of, node, random
from tests.support.internals import context_of

WEIGHTS = {"w": random(160, 128, scale=0.1)}  # large enough to be mapped
DENSE = model_of(
    [node("MatMul", "x w", "p"), node("Softmax", "p", "y")], {"x": random(3, 160)}, WEIGHTS, free={"x": ["n", 160]}
)
ROW = model_of([node("Softmax", "x", "y")], {"x": random(1, 40)}, free={"x": [1, "length"]})
SELECTION = model_of(
    [
        node("Greater", "x zero", "is_kept"),
        node("Squeeze", "is_kept", "flags"),
        node("Compress", "x flags", "kept"),
        node("Softmax", "kept", "y"),
    ],
    {"x": random(1, 40)},
    {"zero": np.float32(0)},
    free={"x": [1, "length"]},
)


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch, caplog):
    """Also fails a test in which the background has stopped for a fault, which a program would never notice."""
    monkeypatch.setenv("ONNXGPU_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("ONNXGPU_CACHE_PLANS", "1")
    monkeypatch.delenv("ONNXGPU_PLAN_AHEAD", raising=False)
    caplog.set_level(logging.DEBUG, "onnxgpu")
    yield tmp_path / "cache"
    assert not [x.exc_info for x in caplog.get_records("call") if "has stopped" in x.message]


@pytest.fixture
def starts(monkeypatch):
    """The background processes that have been started."""
    started, start = [], Channel.start
    monkeypatch.setattr(Channel, "start", lambda self: (start(self), started.append(self._process)))
    return started


def work_for(session, model, first, *others):
    """Returns the plans and compiles that the other shapes cost, once the background is done with the first."""
    check_session(session, model, {"x": random(*first)}, 4e-3)
    assert session.wait_for_plans(300)
    before = dataclasses.replace(session.statistics)
    for shape in others:
        check_session(session, model, {"x": random(*shape)}, 4e-3)
    return session.statistics.plans - before.plans, session.statistics.compiled_kernels - before.compiled_kernels


BATCHES = [(n, 160) for n in (3, 1, 7, 64, 20, 2)]


def test_new_sizes_cost_no_plan_and_a_later_session_no_process(device, starts, tmp_path):
    onnx.save(onnx.ModelProto.FromString(DENSE.SerializeToString()), tmp_path / "m.onnx", save_as_external_data=True)
    for _ in range(2):
        with onnxgpu.Session(tmp_path / "m.onnx", device=device) as session:
            assert work_for(session, DENSE, *BATCHES) == (0, 0)
        assert len(starts) == 1


@pytest.mark.slow
def test_a_model_that_differs_from_its_file_is_planned_ahead_as_it_is(device, tmp_path):
    onnx.save(DENSE, tmp_path / "m.onnx")
    model = dataclasses.replace(onnxgpu.loader.load(DENSE), path=str(tmp_path / "m.onnx"))
    onnx.save(SELECTION, tmp_path / "m.onnx")
    with onnxgpu.Session(model, device=device) as session:
        assert work_for(session, DENSE, *BATCHES) == (0, 0)


@pytest.mark.slow
def test_sizes_that_follow_from_the_data_are_planned_ahead_too(device):
    with onnxgpu.Session(SELECTION, device=device) as session:
        assert work_for(session, SELECTION, *[(1, n) for n in (40, 41, 70, 25, 100)]) == (0, 0)


def is_on_general_plan(session):
    context = context_of(session)
    return any(context.steps[0].instance.segment in x for x in context.planner._general_roots.values())


@pytest.mark.slow
@pytest.mark.parametrize("model", [ROW, SELECTION], ids=["whole", "with a break"])
def test_the_general_plan_serves_a_size_until_its_own_is_made(device, monkeypatch, model):
    first, far = (1, 40), (1, 70_000)
    monkeypatch.setattr(courier, "MOST_SAMPLES", 2 if model is SELECTION else 1)  # so that none is drawn around `far`
    with onnxgpu.Session(model, device=device) as session:
        assert work_for(session, model, first, far) == (0, 0) and is_on_general_plan(session)
        assert session.wait_for_plans(300)
        assert work_for(session, model, far, far) == (0, 0) and not is_on_general_plan(session)
        assert session.statistics.plans == 1


@pytest.mark.slow
def test_a_model_with_a_break_waits_for_no_size_after_its_first(device, monkeypatch):
    monkeypatch.setattr(courier, "START_SECONDS", 60)  # so that nothing comes from the background
    with onnxgpu.Session(SELECTION, device=device) as session:
        for length in 40, 41, 9000, 70_000, 25:
            check_session(session, SELECTION, {"x": random(1, length)}, 4e-3)
            assert is_on_general_plan(session) and session.statistics.plans == 1


@pytest.mark.slow
def test_a_later_session_starts_on_the_plan_that_was_made_for_the_first_sizes(device):
    for plans in 1, 0:
        with onnxgpu.Session(SELECTION, device=device) as session:
            check_session(session, SELECTION, {"x": random(1, 40)}, 4e-3)
            assert (session.statistics.plans, is_on_general_plan(session)) == (plans, bool(plans))
            assert work_for(session, SELECTION, (1, 40), (1, 40)) == (0, 0) and not is_on_general_plan(session)


@pytest.mark.slow
@pytest.mark.parametrize("model", [ROW, SELECTION], ids=["whole", "with a break"])
def test_a_bundle_has_the_sizes_that_only_the_general_plan_has_served(device, tmp_path, model):
    with onnxgpu.Session(model, device=device) as session:
        work_for(session, model, (1, 40), (1, 70_000))
        assert is_on_general_plan(session)
        session.save(tmp_path / "m.ogpu")
    with onnxgpu.Session(tmp_path / "m.ogpu", device=device) as session:
        check_session(session, model, {"x": random(1, 70_000)}, 4e-3)
        assert session.statistics.plans == 0


@pytest.mark.slow
def test_a_profile_is_not_of_the_general_plan(device):
    with onnxgpu.Session(ROW, device=device, dynamic="length") as session:
        work_for(session, ROW, (1, 40))
        plans = session.statistics.plans
        profile(session, {"x": random(1, 70_000)}, rounds=1)
        assert session.statistics.plans == plans + 1


@pytest.mark.slow
def test_a_run_plans_for_itself_once_the_background_has_failed(device, monkeypatch, caplog):
    with onnxgpu.Session(ROW, device=device) as session:
        work_for(session, ROW, (1, 40))
        monkeypatch.setattr(channel, "_PROGRAM", "raise SystemExit(1)")
        assert work_for(session, ROW, (1, 40), (1, 70_000)) == (0, 0) and is_on_general_plan(session)
        assert session.wait_for_plans(300)
        work_for(session, ROW, (1, 70_000))
        assert not is_on_general_plan(session)
    caplog.clear()


@pytest.mark.parametrize("arch", ["sm_75", "sm_86", "sm_90a"])
def test_one_general_plan_admits_every_size(arch):
    nodes = [
        node("Conv", "x w", "c", pads=[1] * 4),
        node("Conv", "c d", "e", pads=[1] * 4, group=32),
        node("GlobalAveragePool", "e", "g"),
        node("Mul", "e g", "m"),
        node("Softmax", "m", "y"),
    ]
    weights = {"w": random(32, 16, 3, 3), "d": random(32, 1, 3, 3)}
    model = model_of(nodes, {"x": random(2, 16, 9, 8)}, weights, free={"x": ["n", 16, "h", "w"]})
    shapes = [(2, 16, 9, 8), (1, 16, 3, 2), (64, 16, 2048, 2048), (3, 16, 2, 700)]
    for is_general in False, True:
        free = [size_name("x", axis) for axis in (0, 2, 3)]
        planner = Planner(onnxgpu.loader.load(model).graph, ["y"], Options(target_named(arch)), free)
        planner.is_general = is_general
        firsts = {planner.follow({"x": Feed(FLOAT32, shape)}, False)[0] for shape in shapes}
        assert len(firsts) == 1 if is_general else len(firsts) > 2


def test_a_path_ends_where_it_reads_more_than_the_run_that_it_follows():
    planner = Planner(onnxgpu.loader.load(SELECTION).graph, ["y"], Options(HOST))
    long, single = ({"x": Feed.describe(random(1, n))} for n in (40, 1))  # whose flag is read along with the count
    (first,) = planner.follow(long, False)
    counts = dict.fromkeys(first.read_symbols, 1)
    assert planner.follow(long, False, [first.reason], counts)[-1].is_last
    (other,) = planner.follow(single, False, [first.reason], counts)
    assert other.reason == first.reason and other.read_symbols > first.read_symbols


def test_closing_a_session_is_no_failure_of_the_background(device, starts, monkeypatch):
    monkeypatch.setattr(channel, "_PROGRAM", "import sys; sys.stdin.buffer.read()")
    exit_status = Channel.exit_status

    def closed_meanwhile(self):
        self.close()
        starts[0].wait()
        return exit_status(self)

    monkeypatch.setattr(Channel, "exit_status", closed_meanwhile)
    with onnxgpu.Session(DENSE, device=device) as session:
        work_for(session, DENSE, BATCHES[0])
        time.sleep(0.3)  # for the fixture to see what is logged
    assert starts[0].returncode


def test_the_log_has_the_cause_of_a_failure_in_the_background(device, monkeypatch, caplog):
    monkeypatch.setattr(channel, "_PROGRAM", "raise LookupError('no such luck')")
    with onnxgpu.Session(DENSE, device=device) as session:
        assert work_for(session, DENSE, *BATCHES[:2])[0] > 0
    assert "LookupError: no such luck" in caplog.text
    caplog.clear()


@pytest.mark.slow
def test_a_damaged_plan_is_made_again(device, empty_cache):
    with onnxgpu.Session(DENSE, device=device) as session:
        work_for(session, DENSE, BATCHES[0])
        for path in (segments := list(empty_cache.rglob("*.segment"))):
            path.write_bytes(path.read_bytes()[:-9])
        assert segments and work_for(session, DENSE, *BATCHES)[0] > 0


def test_it_can_be_turned_off_and_fixed_sizes_start_nothing(device, starts, monkeypatch):
    fixed = model_of([node("Neg", "x", "y")], {"x": random(3, 160)})
    for model, options in (DENSE, {"plan_ahead": False}), (fixed, {}), (DENSE, {}):
        with onnxgpu.Session(model, device=device, **options) as session:
            work_for(session, model, BATCHES[0])
        monkeypatch.setenv("ONNXGPU_PLAN_AHEAD", "0" if model is fixed else "")
    assert not starts
    monkeypatch.setenv("ONNXGPU_PLAN_AHEAD", "maybe")
    with pytest.raises(onnxgpu.UsageError, match="ONNXGPU_PLAN_AHEAD"):
        onnxgpu.Session(DENSE, device=device)


EARLY_EXIT = """
import os, signal, sys, time, numpy, onnxgpu
session = onnxgpu.Session(sys.argv[1], device=sys.argv[2])
session.run(None, {"x": numpy.ones((3, 160), "float32")})
while (process := session._lookahead._courier._channel._process) is None:
    time.sleep(0.01)
os.kill(process.pid, signal.SIGSTOP)  # so that a program which waited for it would never end
print(process.pid, flush=True)
if sys.argv[3] == "killed":
    os.kill(process.pid, signal.SIGCONT)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["exits", "killed"])
def test_a_program_ends_without_waiting_and_leaves_no_process(device, tmp_path, ending):
    onnx.save(DENSE, tmp_path / "m.onnx")
    command = [sys.executable, "-c", EARLY_EXIT, tmp_path / "m.onnx", device, ending]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=Path(__file__).parents[2])
    assert not result.stderr
    status, deadline = Path(f"/proc/{int(result.stdout)}/status"), time.monotonic() + 60
    while os.path.exists(status) and "zombie" not in subprocess.getoutput(f"cat {status}"):
        assert time.monotonic() < deadline
        time.sleep(0.05)
