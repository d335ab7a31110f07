"""What commands do with a model's text, with the user's files, and with Ctrl-C."""

import json
import os
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx
import pytest
from click.testing import CliRunner
from onnx import helper, numpy_helper

from onnxgpu.cli.main import main
from tests.badfiles.models import assert_printable
from tests.badfiles.mutations import HOSTILE, MARKER
from tests.support.graphs import model_of, node
from tests.support.subgraphs import model, subgraph, tensor

X = np.array([[1, -2, 3]], np.float32)
WRITERS = [("run", "--output"), ("profile", "--trace"), ("profile", "--html")]


@pytest.fixture
def command(tmp_path, monkeypatch, device):
    """Runs in a folder of its own, two deep, so that a path which climbs out of it would show."""
    (tmp_path / "a/b/work").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b/work")

    def invoke(name, *arguments, exit_code=0):
        where = () if name == "inspect" else ("--device", device)
        result = CliRunner().invoke(main, [name, "m.onnx", *where, *arguments], catch_exceptions=False, color=True)
        assert result.exit_code == exit_code, result.output
        return result

    return invoke


def save_hostile_model(op_type="Gather"):
    x, i, y = (role + HOSTILE for role in "xiy")
    nodes = [helper.make_node(op_type, [x, i], [HOSTILE], HOSTILE), helper.make_node("Neg", [HOSTILE], [y], y)]
    proto = model_of(nodes, {x: X, i: np.zeros(20, np.int64)}, free={x: [HOSTILE, 3]})
    proto.graph.output[0].name = y
    proto.producer_name = proto.graph.name = HOSTILE
    helper.set_model_props(proto, {HOSTILE: HOSTILE})
    onnx.save(proto, "m.onnx")


@pytest.mark.parametrize("form", [(), ("--json",)])
@pytest.mark.parametrize(
    ("arguments", "exit_code"),
    [
        (("run", "--output", "out"), 0),
        (("run", "--range", f"i{HOSTILE}=7,7"), 2),
        (("run", "--fetch", MARKER), 2),
        (("validate", "--per-node"), 0),
        (("validate", "--expected", "wrong.npy"), 1),
        (("profile", "--all", "--html", "out/p.html", "--trace", "out/t.json"), 0),
        (("inspect", "--plan", "--all", "--dump", "out"), 0),
    ],
)
def test_a_models_text_stays_text(command, tmp_path, arguments, exit_code, form):
    save_hostile_model()
    np.save("wrong.npy", np.full((20, 3), 9, np.float32))
    result = command(*arguments, *form, exit_code=exit_code)
    assert MARKER in result.output
    assert_printable(result.output)
    written = {path for path in tmp_path.rglob("*") if path.is_file() and path.name not in ("m.onnx", "wrong.npy")}
    assert {path.parent for path in written} == ({Path.cwd() / "out"} if "out" in " ".join(arguments) else set())
    for path in written:
        assert path.name.isprintable()
        if path.suffix == ".cu":
            assert MARKER not in path.read_text()
        elif path.suffix in (".html", ".json"):
            assert_printable(text := path.read_text())
            assert MARKER in text and (json.loads(text) if path.suffix == ".json" else "<img" not in text)


def test_bench_and_obstacles_show_a_models_text_as_text(command):
    save_hostile_model()
    assert_printable(command("bench", "--runs", "2").output)
    save_hostile_model("Unknown")
    assert_printable(command("inspect", exit_code=3).output)
    assert_printable(command("run", exit_code=3).output)


def save_with_external_data(location):
    proto = model_of([node("Add", "x w", "y")], {"x": X})
    proto.graph.initializer.append(numpy_helper.from_array(X, "w"))
    onnx.save(proto, "m.onnx", save_as_external_data=True, location=location, size_threshold=0)


def contents():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


@pytest.mark.parametrize("link", [os.link, os.symlink])
@pytest.mark.parametrize("victim", ["m.onnx", "weights.npz", "x.npz", "plugin.py"])
@pytest.mark.parametrize(("name", "option"), [*WRITERS, ("inspect", "--dump")])
def test_no_output_goes_over_an_input(command, name, option, victim, link):
    save_with_external_data("weights.npz")
    np.savez("x.npz", x=X)
    Path("plugin.py").write_text("pass\n")
    Path("out").mkdir()
    link(Path(victim).absolute(), "out/scalar.cuh" if name == "inspect" else "out/result.npz")
    before, destination = contents(), "out" if name == "inspect" else "out/result.npz"
    result = command(name, "--input", "x.npz", "--plugin", "plugin.py", option, destination, exit_code=2)
    assert "would be overwritten" in result.stderr
    assert contents() == before


@pytest.mark.parametrize(("name", "option"), [*WRITERS, ("inspect", "--dump")])
def test_a_write_that_is_cut_short_leaves_the_earlier_files(command, name, option):
    save_with_external_data("weights")
    command(name, option, "out.npz")
    before, (soft, hard) = contents(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, hard))
    try:
        result = command(name, option, "out.npz", "--seed", "1", exit_code=2)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft, hard))
    assert "cannot write" in result.stderr
    assert contents() == before


@pytest.mark.parametrize("name", ["a\0b", "n" * 70_000], ids=["zero", "long"])
def test_a_name_that_no_archive_can_hold(command, name):
    onnx.save(model_of([node("Neg", "x", name)], {"x": X}, outputs=name), "m.onnx")
    assert "save to a folder" in command("run", "--output", "out.npz", exit_code=2).stderr
    command("run", "--output", "out")
    assert len(list(Path("out").iterdir())) == 1


# Each says when the work that never ends has begun.
ENDLESS_LOOP = """
from onnxgpu.executor.calls import loops
def run(self, inputs, run=loops._Body.run):
    if self.iterations == 100:
        print("working", flush=True)
    return run(self, inputs)
loops._Body.run = run
"""
STUCK_IN_NATIVE_CODE = """
import hashlib, onnxgpu
def run(*_):
    print("working", flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 2**31 - 1)
onnxgpu.Session.run = run
"""
IN_A_FINALIZER = """
import onnxgpu, time
class Slow:
    def __del__(self):
        print("working", flush=True)
        time.sleep(60)
def run(*_):
    Slow()
    time.sleep(60)
onnxgpu.Session.run = run
"""


@pytest.mark.parametrize(
    "plugin", [ENDLESS_LOOP, STUCK_IN_NATIVE_CODE, IN_A_FINALIZER], ids=["loop", "native", "finalizer"]
)
def test_ctrl_c_ends_a_command_promptly(plugin, tmp_path, device):
    body = subgraph([node("Neg", "v", "w")], "i go v", "go w")
    onnx.save(model([node("Loop", "- - x", "y", body=body)], {"x": tensor(shape=[3])}), tmp_path / "m.onnx")
    (tmp_path / "plugin.py").write_text(plugin)
    arguments = ["run", tmp_path / "m.onnx", "--device", device, "--plugin", tmp_path / "plugin.py"]
    with subprocess.Popen(
        [sys.executable, "-m", "onnxgpu", *arguments, "--output", tmp_path / "out.npz"],
        cwd=Path(__file__).parents[2],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits "ignore"
    ) as process:
        try:
            assert process.stdout.readline() == "working\n"
            time.sleep(0.2)
            process.send_signal(signal.SIGINT)
            _, errors = process.communicate(timeout=5)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in errors) == (130, False), errors
    assert errors.splitlines().count("interrupted") == 1
    assert not (tmp_path / "out.npz").exists()
