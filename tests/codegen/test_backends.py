"""The back ends are found by their folders, and nothing outside them knows their names."""

import ast
import json
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from onnxgpu.codegen import backends
from onnxgpu.devices.opening import open_device
from onnxgpu.devices.toolchain import compilers
from onnxgpu.errors import CompilerError, UsageError
from onnxgpu.plan.options import HOST, target_named
from onnxgpu.support import release
from tests.codegen.test_products import convolution, linear
from tests.support.plans import plan_for

TOY = """
from onnxgpu.codegen.backends.mma import Mma
from onnxgpu.codegen.backends.mma.gemm import MmaGemm
from onnxgpu.ir.dtypes import FLOAT16
from onnxgpu.ir.tensor import Conv
import dataclasses

class ToyGemm(MmaGemm):
    def launch(self, tile):
        launch = super().launch(tile)
        launch.kernel = dataclasses.replace(launch.kernel, source=launch.kernel.source + '#include "toy.cuh"\\n')
        return launch

class BACKEND(Mma):
    rank, tensor_core_elements, gemm = 77, (FLOAT16,), ToyGemm

    def runs_on(self, target):
        return target.capability >= 75

    def obstacle(self, primitive, element):
        return "toys do not convolve" if isinstance(primitive, Conv) else None
"""
WITH_THE_TOY = """
import json, numpy, pytest, onnxgpu
from click.testing import CliRunner
from onnxgpu import doctor
from onnxgpu.cli.inspect import inspect
from onnxgpu.codegen import backends
from tests.support import mock_driver, tiles

tiles.implicit_gemms().start()

def plan(model, *flags):
    result = CliRunner().invoke(inspect, [model, "--plan", "--json", *flags], catch_exceptions=False)
    plan = json.loads(result.stdout)["plan"]
    return [plan["tier"], plan["launches"][-1]["kernel"], *(x for x in plan["remarks"] if "instead" in x)]

found = {
    "capped": plan("half.onnx", "--arch=sm_90", "--tier=toy", "--dump=dump"),
    "turing": plan("half.onnx", "--arch=sm_75"),
    "ampere": plan("half.onnx", "--arch=sm_80"),
    "float32": plan("float.onnx", "--arch=sm_75"),
    "convolution": plan("conv.onnx", "--arch=sm_75"),
}
with backends.emulating("toy"), onnxgpu.Session("half.onnx", device="host", tier="toy") as session:
    numpy.save("y.npy", session.run(None, dict(numpy.load("feeds.npz")))[0])
mock_driver.install(pytest.MonkeyPatch(), mock_driver.T4)
print(json.dumps(found | {"doctor": doctor._check_gpu(0)[0].finding}))
"""


def test_a_new_folder_is_a_new_tier(tmp_path):
    for folder in release.PACKAGE, release.KERNELS, release.HOME / "cli":
        shutil.copytree(folder, tmp_path / folder.name)
    (tmp_path / "tests/support").mkdir(parents=True)
    (tmp_path / "tests/__init__.py").touch()
    for name in "mock_driver.py", "tiles.py":
        shutil.copy(release.HOME / "tests/support" / name, tmp_path / "tests/support")
    for path, text in ("onnxgpu/codegen/backends/toy/__init__.py", TOY), ("kernels/toy/toy.cuh", "// a toy\n"):
        (tmp_path / path).parent.mkdir()
        (tmp_path / path).write_text(text)
    model, feeds = linear(16, 32, 16, np.float16)
    np.savez(tmp_path / "feeds.npz", **feeds)
    onnx.save(model, tmp_path / "half.onnx")
    onnx.save(linear(16, 32, 16, np.float32)[0], tmp_path / "float.onnx")
    onnx.save(convolution((1, 32, 5, 5), 16, (3, 3), np.float16)[0], tmp_path / "conv.onnx")

    found = json.loads(subprocess.check_output([sys.executable, "-c", WITH_THE_TOY], cwd=tmp_path))
    assert found["capped"] == found["turing"] == ["toy", "toy"]
    assert (found["ampere"], found["float32"]) == (["mma", "mma"], ["toy", "portable"])
    assert found["convolution"][:2] == ["toy", "turing"]
    assert found["convolution"][2].endswith("turing instead of toy, as toys do not convolve")
    assert found["doctor"].endswith("toy tier") and (tmp_path / "dump/toy.cuh").exists()
    w, b = (onnx.numpy_helper.to_array(x).astype(np.float32) for x in model.graph.initializer)
    np.testing.assert_allclose(
        np.load(tmp_path / "y.npy"), np.maximum(feeds["x"] @ w + b + feeds["skip"], 0), atol=1e-2
    )


def tier_names_in(source):
    """The strings that are a tier's name, and the imports from one's folder."""
    for x in ast.walk(ast.parse(source)):
        if isinstance(x, ast.Constant) and x.value in backends.tiers():
            yield x.value
        elif isinstance(x, ast.Import | ast.ImportFrom):
            paths = [f"{getattr(x, 'module', '')}.{alias.name}." for alias in x.names]
            yield from (tier for tier in backends.tiers() if any(f".backends.{tier}." in path for path in paths))


def test_no_module_outside_a_back_ends_folder_names_one():
    folders = [release.PACKAGE / "codegen/backends" / tier for tier in backends.tiers()]
    paths = [*release.PACKAGE.rglob("*.py"), *(release.HOME / "cli").rglob("*.py")]
    found = {path: list(tier_names_in(path.read_text())) for path in paths if path.parent not in folders}
    assert len(found) > 100 and {path: names for path, names in found.items() if names} == {}
    planted = "from onnxgpu.codegen.backends import mma\nif tier == 'wgmma': pass"
    assert list(tier_names_in(planted)) == ["mma", "wgmma"]


@pytest.mark.parametrize(
    ("arch", "limit", "tiers"),
    [
        ("sm_90a", None, "wgmma mma turing portable"),
        ("sm_90a", "mma", "mma turing portable"),
        ("sm_120", "wgmma", "mma turing portable"),
        ("host", "mma", "portable"),
    ],
)
def test_the_back_ends_of_a_target(arch, limit, tiers):
    assert [x.name for x in backends.usable(target_named(arch), limit)] == tiers.split()


def test_a_product_that_a_back_end_cannot_run_goes_to_the_next_with_a_remark():
    segment = plan_for(*convolution((1, 16, 30, 30), 16, (3, 3), np.float16, strides=[9, 9]), "sm_90a")
    assert segment.launches[-1].kernel.family == "mma"
    assert any("mma instead of wgmma, as its strides" in remark for remark in segment.remarks)


def test_the_host_emulates_a_back_end_only_while_asked_and_only_if_it_can(monkeypatch):
    with backends.emulating("mma"):
        assert [backends.usable(x)[0].name for x in (HOST, target_named("sm_75"))] == ["mma", "turing"]
    assert backends.usable(HOST)[0].name == "portable"
    with backends.emulating("wgmma"):
        assert open_device("host").target.has_clusters
    assert open_device("host").target == HOST
    monkeypatch.setattr(type(backends.named("wgmma")), "is_emulated_on_host", False)
    with pytest.raises(UsageError, match="cannot emulate the wgmma tier"), backends.emulating("wgmma"):
        pass


def test_two_headers_of_one_name_are_refused(tmp_path, monkeypatch):
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "gemm.cuh").touch()
    monkeypatch.setattr(release, "KERNELS", tmp_path)
    with pytest.raises(CompilerError, match=r"a/gemm\.cuh and .*b/gemm\.cuh have the same name"):
        compilers._header_paths.__wrapped__()
