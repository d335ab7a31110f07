"""Commands and sessions as far as they go with neither a GPU nor the host device, on any system."""

import gc
import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest

import onnxgpu
from onnxgpu.devices.toolchain import nvrtc
from onnxgpu.devices.toolchain.compilers import Compiler, Nvrtc
from onnxgpu.support import mapped_files, system
from tests.bundle.support import members_of
from tests.custom.simulated_gpu import SimulatedGpu
from tests.support.graphs import model_of, node, random

pytestmark = [] if sys.platform == "win32" else pytest.mark.slow  # on Linux, each command's own tests cover this
FEEDS = {"größe→x": random(64, 256, dtype=np.float16)}


@pytest.fixture
def model(tmp_path):
    """The path of a model whose weights are mapped from a second file, in a folder with an awkward name."""
    (folder := tmp_path / "Zoë's 模型 (1)").mkdir()
    nodes = [node("MatMul", "größe→x w", "p"), node("Softmax", "p", "y")]
    proto = model_of(nodes, FEEDS, {"w": random(256, 256, dtype=np.float16)})
    (folder / "m.data").write_bytes((weights := proto.graph.initializer[0]).raw_data)
    onnx.external_data_helper.set_external_data(weights, "m.data")
    weights.ClearField("raw_data")
    (folder / "m.onnx").write_bytes(proto.SerializeToString())
    return folder / "m.onnx"


@pytest.fixture
def command(tmp_path):
    def run(*arguments):
        environment = os.environ | {"ONNXGPU_CACHE_DIR": str(tmp_path / "cache"), "CUDA_VISIBLE_DEVICES": ""}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
        line = [sys.executable, "-m", "onnxgpu", *map(str, arguments)]
        return subprocess.run(line, input="", capture_output=True, encoding="utf-8", env=environment, cwd=tmp_path)

    return run


def test_doctor_finds_nvrtc_and_the_cache_and_misses_the_gpu(command):
    result = command("doctor", "--json")
    status = {check["name"]: check["status"] for check in json.loads(result.stdout)["checks"]}
    assert (status["NVRTC"], status["Cache"]) == ("ok", "ok")
    assert (status["Driver"], result.returncode) == (("failed", 4) if system.HOST_DEVICE_OBSTACLE else ("warning", 0))


def test_inspect_shows_a_plan_and_a_pipe_gets_utf_8(command, model):
    result = command("inspect", model, "--plan", "--arch", "sm_86")
    assert result.returncode == 0, result.stderr
    assert "größe→x" in result.stdout and " mma " in result.stdout and "\x1b" not in result.stdout


@pytest.mark.parametrize("major", [12, 13])
def test_compile_makes_a_bundle_and_fills_the_cache(major, command, model, monkeypatch):
    if major not in nvrtc.installed():
        pytest.skip(f"needs the NVRTC of CUDA {major}")
    monkeypatch.setenv("ONNXGPU_NVRTC", str(major))
    result = command("compile", model, "-o", bundle := model.with_suffix(".ogpu"), "--arch", "sm_86", "--json")
    assert result.returncode == 0, result.stderr
    cubins = [x for name, x in members_of(bundle).items() if name.endswith(".cubin")]
    assert len(cubins) >= 3 and all(x.startswith(b"\x7fELF") and nvrtc.cuda_major_of(x) == major for x in cubins)
    assert command("inspect", bundle).returncode == 0
    assert json.loads(command("cache", "clear", "--json").stdout)["entries"] >= len(cubins)


def test_saving_leaves_the_new_file_unmapped_since_windows_could_not_rename_it(model):
    def mapped():
        return sum(type(x) is mapped_files.MappedFile for x in gc.get_objects())

    with onnxgpu.Session(model, device="host") as session:
        gc.disable()
        try:
            before = mapped()
            session.save(model.with_suffix(".ogpu"), FEEDS, arch="sm_86")
            assert mapped() == before
        finally:
            gc.enable()


def test_mapped_weights_that_change_are_refused(model):
    with onnxgpu.Session(model, device="host") as session:
        with model.with_name("m.data").open("r+b") as file:
            file.write(bytes(100))
        with pytest.raises(onnxgpu.ModelError, match="has changed since it was loaded"):
            session.save(model.with_suffix(".ogpu"), FEEDS, arch="sm_86")


def test_new_sizes_are_planned_and_compiled_in_the_background(monkeypatch, tmp_path):
    identity = Nvrtc.identity
    SimulatedGpu(monkeypatch)
    monkeypatch.setattr(Nvrtc, "binaries", Compiler.binaries)
    monkeypatch.setattr(Nvrtc, "identity", identity)
    monkeypatch.setenv("ONNXGPU_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("ONNXGPU_CACHE_PLANS", "1")
    monkeypatch.delenv("ONNXGPU_PLAN_AHEAD", raising=False)
    proto = model_of([node("Softmax", "x", "y")], {"x": random(3, 160)}, free={"x": ["n", 160]})
    with onnxgpu.Session(proto, device="cuda") as session:
        session.run(None, {"x": random(3, 160)})
        assert session.wait_for_plans(300)
        before = session.statistics.plans, session.statistics.compiled_kernels
        session.run(None, {"x": random(20, 160)})
        assert (session.statistics.plans, session.statistics.compiled_kernels) == before


@pytest.mark.skipif(not system.HOST_DEVICE_OBSTACLE, reason="this system has a host device")
def test_a_run_without_a_gpu_says_what_is_missing(command, model):
    result = command("run", model)
    assert result.returncode == 4 and "Traceback" not in result.stderr
    assert "no NVIDIA driver" in result.stderr and "needs a C++ compiler" in result.stderr and "WSL" in result.stderr
