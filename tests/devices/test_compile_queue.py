"""Kernels compile in processes of their own when they are many, and while planning goes on."""

import subprocess
import threading

import pytest

from onnxgpu import Session
from onnxgpu.devices.toolchain import compile_queue, compilers, machine_code
from onnxgpu.devices.toolchain.compilers import Compiler, Nvrtc
from onnxgpu.errors import CompilerError
from onnxgpu.planner.trace import Trace
from tests.custom.simulated_gpu import SimulatedGpu
from tests.support.graphs import model_of, node, random


def sources(count):
    return [f'#include "scalar.cuh"\nextern "C" __global__ void kernel(int* x) {{ *x = {n}; }}' for n in range(count)]


def code_of(binaries):
    return {source: machine_code.functions(binary) for source, binary in binaries.items()}


@pytest.fixture
def children(monkeypatch):
    """The processes that are started, with two workers that both may have one."""
    started = []

    class Noted(subprocess.Popen):
        def __init__(self, *arguments, **options):
            super().__init__(*arguments, **options)
            started.append(self)

    monkeypatch.setenv("ONNXGPU_CACHE_MIB", "0")
    monkeypatch.setattr(subprocess, "Popen", Noted)
    monkeypatch.setattr(compilers, "processors", lambda: 2)
    monkeypatch.setattr(compile_queue, "IN_PROCESS", 0)
    monkeypatch.setattr(compile_queue, "WORTH_PROCESSES", 4)
    return started


def test_many_kernels_compile_in_processes_to_the_same_code(children, monkeypatch):
    compiler = Nvrtc("sm_90a")
    expected = code_of(compiler.binaries(sources(5)[:3]) | compiler.binaries(sources(5)[3:]))
    assert not children
    monkeypatch.setattr(compiler._api, "translate", None)
    assert code_of(compiler.binaries(sources(5))) == expected
    assert len(children) == 2 and None not in [x.returncode for x in children]


def test_a_kernel_that_a_process_refuses_is_an_error_with_the_log(children):
    with pytest.raises(CompilerError, match="no_such_name"):
        Nvrtc("sm_90a").binaries([*sources(5), sources(1)[0] + "\nint y = no_such_name;"])
    assert children and None not in [x.returncode for x in children]


def test_the_work_of_a_process_that_dies_is_done_here(children):
    def kill_all(done, total):
        for child in children if done == 1 else ():
            child.kill()

    compiler = Nvrtc("sm_90a")
    found = code_of(compiler.binaries(sources(6), kill_all))
    assert children and found == code_of({x: compiler.compile(x)[0] for x in sources(6)})


def test_kernels_start_before_their_plan_is_complete_and_compile_once(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXGPU_CACHE_DIR", str(tmp_path))
    SimulatedGpu(monkeypatch)
    compiled, has_begun, finish = [], threading.Event(), Trace._finish

    def note(_, batch, worker):
        compiled.extend(batch)
        has_begun.set()
        return b"", ""

    def finish_later(*arguments, **fields):
        assert has_begun.wait(10)
        return finish(*arguments, **fields)

    monkeypatch.setattr(Nvrtc, "binaries", Compiler.binaries)
    monkeypatch.setattr(Nvrtc, "compiles_singly", True)
    monkeypatch.setattr(Nvrtc, "_compile", note)
    monkeypatch.setattr(Trace, "_finish", finish_later)
    feeds = {"x": random(8, 8)}
    model = model_of([node("Softmax", "x", "a", axis=0), node("Softmax", "a", "y", axis=1)], feeds)
    for _ in range(2):  # the second finds them in the cache
        with Session(model, device="cuda") as session:
            session.run(None, feeds)
    assert len(compiled) == len(set(compiled)) == 2
