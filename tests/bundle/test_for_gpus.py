"""Bundles that are built with no GPU, on a simulated one and on a real one."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

import onnxgpu
from benchmarks import bundle as measurement
from onnxgpu.devices.cuda import driver
from onnxgpu.devices.toolchain import nvrtc
from onnxgpu.devices.toolchain.compilers import Compiler, Nvrtc
from onnxgpu.executor import tuning
from onnxgpu.validation.reference import evaluate
from tests.bundle.support import SCALING, X, members_of, no_compiler, saved
from tests.custom.simulated_gpu import OK, SimulatedGpu
from tests.executor.test_control_flow import recurrence
from tests.ops.test_recurrent_resident import plain
from tests.support import mock_driver
from tests.support.graphs import assert_same, model_of, node, random
from tests.support.subgraphs import i64


def rows(count):
    return {"x": random(count, 64, dtype=np.float16)}


WEIGHT = {"w": random(64, 128, dtype=np.float16, scale=0.1)}
PRODUCT = model_of([node("MatMul", "x w", "p"), node("Relu", "p", "y")], rows(1), WEIGHT, free={"x": ["n", 64]})


@pytest.fixture
def simulate(monkeypatch, tmp_path):
    """Starts an H100 with fewer multiprocessors than the usual one, and gives the list of binaries that it loads."""

    def start(is_compiling=False):
        identity, loaded, descriptor = Nvrtc.identity, [], ctypes.create_string_buffer(128)
        fields = {"MULTIPROCESSOR_COUNT": 114, "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": 227 * 1024}
        monkeypatch.setattr(mock_driver, "H100", mock_driver.H100 | fields)
        monkeypatch.setenv("ONNXGPU_CACHE_DIR", str(tmp_path / "empty"))
        SimulatedGpu(monkeypatch)
        monkeypatch.setattr(Nvrtc, "binaries", Compiler.binaries)
        if is_compiling:
            monkeypatch.setattr(Nvrtc, "_compile", lambda _, batch, abandoned: (batch[0].encode(), ""))
        else:
            monkeypatch.setattr(Nvrtc, "identity", identity)
        monkeypatch.setattr("onnxgpu.devices.cuda.tensor_maps.api", driver.api)
        driver.api().cuModuleLoadData = lambda binary: (loaded.append(binary) or OK, 1)
        encoded = SimpleNamespace(getPtr=lambda: ctypes.addressof(descriptor))

        def encode(element, rank, address, *_):
            descriptor[:8] = address.to_bytes(8, "little")
            return OK, encoded

        driver.api().cuTensorMapEncodeTiled = encode
        return loaded

    return start


def test_cubins_built_with_no_gpu_reach_the_driver_with_no_nvrtc(path, simulate, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("CXX", "no-such-compiler")  # a model of one segment does not have to run
        saved(path, PRODUCT, "host", rows(256), arch="sm_90")
    loaded = simulate()
    with no_compiler(), onnxgpu.Session(path, device="cuda") as session:
        session.run(None, rows(256))
        session.bind(rows(256))
        by_columns = np.asfortranarray(rows(256)["x"])
        session.run(None, {"x": SimpleNamespace(__cuda_array_interface__=by_columns.__array_interface__)})
        assert (session.statistics.plans, session.bundle.build.multiprocessors) == (0, 132)
        assert {"wgmma", "copy"} <= {kernel.family for kernel in session.device.functions}
    assert len(loaded) >= 2 and all(x.startswith(b"\x7fELF") and x in members_of(path).values() for x in loaded)


def test_a_range_is_covered_for_tensor_cores(path, simulate):
    simulate(is_compiling=True)
    saved(path, PRODUCT, "host", rows(8), cover={"n": (1, 40_000)}, arch="sm_90a", multiprocessors=20)
    with onnxgpu.Session(path, device="cuda") as session:
        for count in (3000, 1, 8, 100, 40_000):
            session.run(None, rows(count))
        assert (session.statistics.plans, session.statistics.compiled_kernels) == (0, 0)
        assert session.bundle.build.plans > 3


def test_each_device_takes_its_own_build(path, simulate):
    saved(path, SCALING, "host", X, arch=["sm_75", "host", "sm_90a"])
    simulate()
    with no_compiler():
        for device, arch in ("host", "host"), ("cuda", "sm_90a"):
            session = onnxgpu.Session(path, device=device)
            session.run(None, X)
            assert session.bundle.build.arch == arch


@pytest.mark.parametrize("major", nvrtc.installed())
def test_kernels_of_a_newer_cuda_than_the_drivers_are_rebuilt(major, path, simulate, monkeypatch):
    monkeypatch.setenv("ONNXGPU_NVRTC", str(major))
    saved(path, SCALING, "host", X, arch="sm_90a")
    loaded = simulate(is_compiling=True)
    driver.api().cuDriverGetVersion = lambda: (OK, 12040)
    warning = pytest.warns(onnxgpu.BundleWarning, match="compiled for CUDA 13, and this driver is for CUDA 12")
    with warning if major == 13 else no_compiler():
        onnxgpu.Session(path, device="cuda").run(None, X)
    assert {x in members_of(path).values() for x in loaded} == {major == 12}


def test_tuning_is_saved_and_not_repeated(path, simulate, monkeypatch):
    loaded = simulate(is_compiling=True)
    monkeypatch.setattr(tuning, "_search", lambda _, launches: [len(x.variants) for x in launches])
    with onnxgpu.Session(PRODUCT, device="cuda", tune=True) as session:
        session.save(path, rows(256))
        (launch,) = session._engine.planner.all_plans()[0].first.launches
    monkeypatch.delattr(tuning, "_search")
    loaded.clear()
    onnxgpu.Session(path, device="cuda").run(None, rows(256))
    assert launch.variants[-1].kernel.source.encode() in loaded and launch.kernel.source.encode() not in loaded


def check_on_the_gpu(path, proto, runs):
    with no_compiler(), onnxgpu.Session(path, device="cuda") as session:
        for feeds in runs:
            wanted = list(evaluate(proto, feeds).outputs.values())
            for outputs in session.run(None, feeds), session.bind(feeds).read():
                for got, want in zip(outputs, wanted, strict=True):
                    assert_same(got, np.asarray(want))
        assert session.statistics.plans == 0


@pytest.fixture
def arch():
    with onnxgpu.Session(SCALING, device="cuda") as session:
        if session.device.target.capability != session.device.capability:
            pytest.skip("a GPU cannot load the cubins of the architecture that is forced on it")
        return session.device.target.arch


@pytest.mark.gpu
def test_a_process_with_no_nvrtc_answers_from_a_bundle_of_a_process_with_no_gpu(path, tmp_path, arch):
    source, inputs = tmp_path / "model.onnx", tmp_path / "inputs.npz"
    source.write_bytes(PRODUCT.SerializeToString())
    np.savez(inputs, **rows(256))
    measurement.build_without_a_gpu(source, path, inputs, arch)
    _, (got,) = measurement.first_answer(path, inputs, "cuda")
    assert_same(got, evaluate(PRODUCT, rows(256)).outputs["y"])


@pytest.mark.gpu
@pytest.mark.parametrize("count", [20, 300])
def test_a_range_planned_for_another_count_of_multiprocessors(count, path, arch):
    saved(path, PRODUCT, "host", rows(8), cover={"n": (1, 40_000)}, arch=arch, multiprocessors=count)
    check_on_the_gpu(path, PRODUCT, map(rows, (1, 8, 100, 3000, 40_000)))


@pytest.mark.gpu
def test_a_loop_whose_path_was_learnt_on_the_host(path, arch):
    def feeds(trips):
        return {"n": i64(trips), "x": random(32, 16), "b": random(16)}

    nodes = [node("Neg", "b", "bias"), node("Loop", "n - x", "y all", body=recurrence())]
    proto = model_of(nodes, feeds(1), {"w": random(16, 16, scale=0.1)}, "y all")
    check_on_the_gpu(saved(path, proto, "host", feeds(20), arch=arch), proto, [feeds(20), feeds(33)])


@pytest.mark.gpu
def test_a_tuned_bundle(path):
    check_on_the_gpu(saved(path, PRODUCT, "cuda", rows(512), tune=True), PRODUCT, [rows(512)])


def test_a_bundle_whose_clusters_are_too_large_for_the_gpu_is_rebuilt(path, simulate):
    case = plain("LSTM", 3, 2, 512, directions=1)
    saved(path, case.model, "host", case.feeds, arch="sm_90")
    simulate(is_compiling=True)
    with (
        pytest.warns(onnxgpu.BundleWarning, match="clusters of 16 blocks"),
        onnxgpu.Session(path, device="cuda") as session,
    ):
        session.run(None, case.feeds)
        assert 1 < max(kernel.cluster for kernel in session.device.functions) <= 8
