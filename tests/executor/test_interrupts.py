"""Ctrl-C at any point of a call leaves a session that answers rightly, from any thread, and that frees everything."""

import _thread
import contextlib
import gc
import itertools
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxgpu
from onnxgpu.devices.cuda import driver
from onnxgpu.devices.toolchain.compile_queue import CompileQueue
from onnxgpu.support.workers import map_in_threads
from tests.custom.simulated_gpu import SimulatedGpu
from tests.support.graphs import random

TESTS = str(Path(__file__).parents[1])


def parsed(graph):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 18]> {graph}')


NEGATION = parsed("g (float[n] x) => (float[n] y) { y = Neg(x) }")
LOOKUP = parsed("g (float[n] x, int64[m] at) => (float[m] y) { y = Gather(x, at) }")
# A graph break that reads a count, and a loop with a plan of its own and a weight.
COUNTING = parsed("""g (float[n] x) => (float[n] y) <float zero = {0}, float[1] step = {3}, int64 many = {17}> {
  positive = Greater(x, zero)  found = NonZero(positive)  count = Size(found)  trips = Add(count, many)
  y = Loop(trips, "", x) <body = b (int64 i, bool go, float[n] sum) => (bool on, float[n] next) {
    on = Identity(go)  next = Add(sum, step) }> }""")
X = np.arange(20, dtype=np.float32) - 17


def interrupted(point, call):
    """Calls it with a KeyboardInterrupt at the nth place where Python delivers signals. False if it has fewer."""
    places = itertools.count()

    def hook(frame, event, argument):
        is_ours = not frame.f_code.co_filename.startswith(TESTS)  # and no stand-in for the driver, which is C
        if event in ("call", "return", "c_return") and is_ours and next(places) == point:
            raise KeyboardInterrupt

    try:
        sys.setprofile(hook)
        call()
    except KeyboardInterrupt as error:
        sys.last_traceback = error.__traceback__  # which a notebook keeps, and with it every frame
    finally:
        sys.setprofile(None)
    return next(places) > point


@pytest.fixture(autouse=True)
def interrupts_in_finalizers_are_dropped(monkeypatch):
    """As Python drops them. pytest would keep each, and with it the memory that was being freed."""
    report = sys.unraisablehook
    monkeypatch.setattr(sys, "unraisablehook", lambda x: None if x.exc_type is KeyboardInterrupt else report(x))


@pytest.fixture
def each_point(device):
    """Gives a function that interrupts a call at one point after another, and checks from another thread after each."""

    def current_context():
        return int(driver.check(driver.api().cuCtxGetCurrent())) if device == "cuda" else None

    def try_all(prepare, call, check, points=None):
        before = current_context()
        for tried, point in enumerate(points or itertools.count()):
            prepare()
            if not interrupted(point, call):
                return tried
            assert current_context() == before
            thread.submit(check).result(timeout=60)

    thread = ThreadPoolExecutor(1)
    yield try_all
    thread.shutdown(wait=False)


def assert_all_freed(session):
    session.close()
    sys.last_traceback = None
    gc.collect()
    assert session.device_bytes == 0


@pytest.mark.parametrize("dynamic", [(), ("n",)])
@pytest.mark.parametrize("on_device", [False, True])
def test_a_run_whose_buffers_have_moved(on_device, dynamic, device, each_point):
    session = onnxgpu.Session(NEGATION, device=device, dynamic=dynamic)

    def run(x):
        (y,) = session.run(None, {"x": session.to_device(x) if on_device else x})
        np.testing.assert_array_equal(np.asarray(y), -x)

    def prepare():
        session._contexts.close()
        run(X), run(random(200))

    def interruptible():
        session.run(None, {"x": session.to_device(X + 1) if on_device else X + 1})

    assert each_point(prepare, interruptible, lambda: (run(X + 2), run(X + 3))) > 100
    assert_all_freed(session)


def test_a_launch_that_several_threads_share(device, each_point, monkeypatch):
    monkeypatch.setattr("onnxgpu.devices.host.queue.processors", lambda: 3)
    session, x = onnxgpu.Session(NEGATION, device=device), random(60_000)

    def check():
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], -x)

    assert each_point(check, lambda: session.run(None, {"x": x + 1}), check) > 100
    assert_all_freed(session)


def test_an_index_out_of_range_is_not_left_for_the_next_run(device, each_point):
    session = onnxgpu.Session(LOOKUP, device=device)

    def check():
        np.testing.assert_array_equal(session.run(None, {"x": X, "at": np.arange(20)})[0], X)

    def out_of_range():
        with contextlib.suppress(onnxgpu.IndexOutOfRangeError):
            session.run(None, {"x": X, "at": np.arange(20) + 5})

    assert each_point(check, out_of_range, check) > 100


def counted(x):
    return x + 3 * (17 + (x > 0).sum())


def test_a_run_with_a_graph_break_and_a_loop(device, each_point):
    session = onnxgpu.Session(COUNTING, device=device)

    def check():
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], counted(X))

    check()
    assert each_point(check, lambda: session.run(None, {"x": X + 1}), check, itertools.count(0, 37)) > 50
    assert_all_freed(session)


def test_a_first_run_which_plans_and_loads(device, each_point):
    sessions = []

    def prepare():
        sessions[:] = [onnxgpu.Session(COUNTING, device=device)]

    def check():
        np.testing.assert_array_equal(sessions[0].run(None, {"x": X})[0], counted(X))

    prepare(), check()
    assert each_point(prepare, lambda: sessions[0].run(None, {"x": X}), check, itertools.count(0, 997)) > 20


@pytest.mark.parametrize("method", ["run", "write", "read", "synchronize"])
def test_a_binding_keeps_its_inputs_and_its_output_buffers(method, device, each_point):
    session, order = onnxgpu.Session(LOOKUP, device=device), np.arange(20)[::-1]
    target = session.to_device(X)
    binding = session.bind({"x": X, "at": order}, outputs={"y": target})
    (output,) = binding.outputs
    call = (lambda: binding.write({"x": X + 1})) if method == "write" else getattr(binding, method)

    def prepare():
        binding.write({"x": X + 5})
        binding.run()
        binding.write({"x": X})

    def check():
        try:
            binding.run()
        except onnxgpu.UsageError as error:
            assert method == "write" and "write it again" in str(error)
            binding.write({"x": X})
            binding.run()
        binding.synchronize()
        assert any(np.array_equal(output.numpy(), x[order]) for x in [X, X + 1][: 1 + (method == "write")])

    assert each_point(prepare, call, check) > 20


def test_the_current_context_and_the_capture_are_left_as_they_were(monkeypatch):
    gpu, current = SimulatedGpu(monkeypatch), ["the caller's"]
    mock = driver.api()
    mock.cuCtxGetCurrent = lambda: (0, current[-1])
    mock.cuCtxSetCurrent = lambda context: current.append(context) or (0,)
    session = onnxgpu.Session(NEGATION, device="cuda")
    session.run(None, {"x": X})
    for point in itertools.count(0, 3):
        session._contexts.close()
        if not interrupted(point, lambda: session.run(None, {"x": X})):
            break
        assert (current[-1], gpu._status, driver.capture_lock.locked()) == ("the caller's", 0, False), point
    assert point > 300 and session.statistics.captures > 10
    session.close()


def compile_three():
    with contextlib.closing(CompileQueue(lambda batch, worker: (b"", ""), 2)) as queue:
        queue.add(("a",))
        list(queue.results([("b",), ("a",), ("c",)]))


@pytest.mark.parametrize("work", [compile_three, lambda: map_in_threads(abs, range(-5, 0))])
def test_no_thread_that_compiles_or_hashes_is_left_waiting(work):
    gc.collect()
    threads = _thread._count()
    for point in itertools.count():
        if not interrupted(point, work):
            break
    sys.last_traceback, deadline = None, time.monotonic() + 30
    gc.collect()
    while _thread._count() > threads and time.monotonic() < deadline:
        time.sleep(0.01)
    assert point > 20 and _thread._count() <= threads
