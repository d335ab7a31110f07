"""Copies between the host and a GPU are right however streams interleave, and overlap others' kernels."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxgpu
from onnxgpu.devices.cuda import bulk_copies
from tests.executor import test_feedback
from tests.support.graphs import model_of, node, random
from tests.support.simulated_streams import SimulatedStreams
from tests.support.subgraphs import subgraph

LARGE = 2_500_001  # floats: several pieces for each thread, and the last one short
MODEL = model_of(
    [node("Sub", "x offset", "y"), node("Neg", "offset", "z")],
    {"x": random(1), "offset": random(1)},
    outputs="y z",
    free={"x": ["n"]},
)


@pytest.fixture(params=["late", "early", pytest.param("real", marks=pytest.mark.gpu)])
def streams(request, monkeypatch):
    monkeypatch.setattr(bulk_copies, "processors", lambda: 4)
    monkeypatch.setattr(bulk_copies, "MOST_PIECE_BYTES", 1 << 19)
    return None if request.param == "real" else SimulatedStreams(monkeypatch, request.param == "early")


@pytest.fixture
def session(streams):
    with onnxgpu.Session(MODEL, device="cuda", dynamic="n") as session:
        yield session


def feeds_of(seed, count=LARGE):
    return {"x": np.arange(seed, count + seed, dtype=np.float32), "offset": np.float32([3 * seed])}


def check(outputs, feeds):
    assert np.array_equal(outputs[0], feeds["x"] - feeds["offset"])
    assert np.array_equal(outputs[1], -feeds["offset"])


def test_threads_get_their_own_results_at_every_size(session):
    def call(seed):
        feeds = feeds_of(seed, [LARGE, 7, 300_000, 524_288, 0][seed % 5])
        check(session.run(None, feeds), feeds)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(call, range(20)))


def test_an_input_is_not_overwritten_under_a_call_that_has_returned_early(session):
    results = [session.run(None, feeds_of(seed), on_device=seed % 3 > 0) for seed in range(6)]
    for seed, outputs in enumerate(results):
        check(outputs, feeds_of(seed))


def test_a_strided_input_may_change_as_soon_as_the_call_returns(session):
    wide = np.repeat(feeds_of(1)["x"], 2)
    outputs = session.run(None, feeds_of(1) | {"x": wide[::2]}, on_device=True)
    wide[:] = 0
    check(outputs, feeds_of(1))


def test_a_bindings_large_input_is_written_after_its_last_run(session):
    binding, kept = session.bind(feeds_of(0)), []
    for seed in range(1, 4):
        binding.run()
        kept.append([session.to_device(x) for x in binding.outputs])
        binding.write(feeds_of(seed))
    for seed, outputs in enumerate(kept):
        check(outputs, feeds_of(seed))


def test_outputs_that_outgrow_the_pinned_memory_arrive_whole(streams):
    feeds = {"x": random(100_000)}
    model = model_of([node("Neg", "x", "a"), node("Abs", "x", "b"), node("Add", "x x", "c")], feeds, outputs="a b c")
    with onnxgpu.Session(model, device="cuda") as session:
        np.testing.assert_array_equal(session.run(None, feeds), [-feeds["x"], abs(feeds["x"]), 2 * feeds["x"]])


def test_a_growing_cache_waits_for_nothing_that_it_needs(streams, monkeypatch):
    monkeypatch.setattr(test_feedback.growing, "_USUAL_ROOM", 4)
    with onnxgpu.Session(test_feedback.joining(), device="cuda", dynamic=["past", "new"]) as session:
        news = [test_feedback.entries(1, seed=seed) for seed in range(20)]
        past, results = test_feedback.entries(0), []
        for new in news:
            results.append(session.run(None, {"past": past, "new": new}, on_device=True))
            past = results[-1][1]
        for count, (y, present) in enumerate(results, 1):
            np.testing.assert_array_equal(present, np.concatenate(news[:count], 1))
            np.testing.assert_allclose(y, sum(news[:count]), atol=1e-5)


@pytest.mark.parametrize("count", [7, 300_000, LARGE])
def test_an_upload_does_not_wait_for_other_callers_kernels(monkeypatch, count):
    streams = SimulatedStreams(monkeypatch, are_copies_early=False)
    with onnxgpu.Session(MODEL, device="cuda", dynamic="n") as session:
        other = session.bind(feeds_of(0, 5))
        session.run(None, feeds_of(1, count))
        streams.log.clear()
        other.run()
        check(session.run(None, feeds_of(2, count)), feeds_of(2, count))
        assert streams.log[0] == "upload"


@pytest.mark.parametrize(("is_stream_shared", "on_the_kernels_stream"), [(False, True), (True, False)])
def test_small_copies_leave_the_kernels_stream_to_other_callers(monkeypatch, is_stream_shared, on_the_kernels_stream):
    SimulatedStreams(monkeypatch, are_copies_early=False)
    with onnxgpu.Session(MODEL, device="cuda", dynamic="n") as session:
        other, cu, used = session.bind(feeds_of(0, 5)), session.device._api, []
        session.run(None, feeds_of(1, 300_000))
        for name in "cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync":
            copy = getattr(cu, name)
            monkeypatch.setattr(cu, name, lambda *x, copy=copy: used.append(x[-1]) or copy(*x))
        if is_stream_shared:
            other.run()
        check(session.run(None, feeds_of(2, 300_000)), feeds_of(2, 300_000))
        assert [stream == session.device.stream for stream in used] == 4 * [on_the_kernels_stream]


def test_a_call_does_not_wait_for_kernels_that_came_after_its_own(monkeypatch):
    streams = SimulatedStreams(monkeypatch, are_copies_early=False)
    with onnxgpu.Session(MODEL, device="cuda", dynamic="n") as session:
        other, cu = session.bind(feeds_of(0, 5)), session.device._api
        session.run(None, feeds_of(1))
        launches, wait = session.statistics.launches, cu.cuEventSynchronize

        def wait_after_another_call(event):
            if streams.has_kernels_waiting:
                other.run()
            return wait(event)

        monkeypatch.setattr(cu, "cuEventSynchronize", wait_after_another_call)
        streams.log.clear()
        check(session.run(None, feeds_of(2)), feeds_of(2))
        assert streams.log.count("kernel") == launches
        assert streams.has_kernels_waiting


def test_pinned_memory_stops_growing_although_every_output_is_kept(monkeypatch):
    streams = SimulatedStreams(monkeypatch, are_copies_early=False)
    with onnxgpu.Session(MODEL, device="cuda", dynamic="n") as session:
        kept = [session.run(None, feeds_of(seed, count)) for seed, count in enumerate([LARGE, 400_000])]
        pinned = streams.pinned_bytes
        kept += [session.run(None, feeds_of(seed, count)) for seed, count in enumerate(4 * [LARGE, 400_000])]
        assert streams.pinned_bytes == pinned < 24 << 20 < sum(y.nbytes for y, _ in kept)


def test_an_input_of_the_branch_that_is_not_taken_is_not_uploaded(monkeypatch):
    streams = SimulatedStreams(monkeypatch, are_copies_early=False)
    branches = {
        f"{name}_branch": subgraph([node("Neg", x, name)], "", name) for name, x in (("then", "a"), ("else", "b"))
    }
    feeds = {"a": random(40), "b": random(40, seed=1), "flag": np.array(True)}
    with onnxgpu.Session(model_of([node("If", "flag", "y", **branches)], feeds), device="cuda") as session:
        for flag, name in (True, "a"), (False, "b"), (True, "a"):
            streams.log.clear()
            np.testing.assert_array_equal(session.run(None, feeds | {"flag": np.array(flag)})[0], -feeds[name])
        assert streams.log == ["upload", "kernel", "download"]
