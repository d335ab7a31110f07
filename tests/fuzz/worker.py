"""What one process of the fuzzer does with a seed."""

import contextlib
import functools
from dataclasses import dataclass
from unittest import mock

import numpy as np
import onnx
import onnxruntime

from onnxgpu.devices.host import queue as host
from onnxgpu.devices.opening import open_device
from onnxgpu.devices.toolchain import compilers
from tests.fuzz.generator import generate
from tests.fuzz.oracle import Oracle, Undecidable
from tests.fuzz.shrinker import shrink
from tests.fuzz.trial import PLANS, Setting, first_failure
from tests.memory import checked
from tests.support.launched import kinds_of, launched
from tests.support.plans import aliasing_seen


@dataclass(frozen=True)
class Outcome:
    verdict: str  # "passed", "failed" or "undecidable"
    features: frozenset = frozenset()  # of the graph and its setting
    kernels: frozenset = frozenset()
    report: str = ""


@contextlib.contextmanager
def prepared(arguments):
    with (
        mock.patch.object(compilers, "processors", lambda: 1),
        mock.patch.object(host, "processors", lambda: 1),
        mock.patch.object(onnxruntime, "SessionOptions", functools.partial(_one_thread, onnxruntime.SessionOptions)),
        checked(poison=arguments.poison, asan=arguments.asan),
    ):
        device = None if arguments.compile_for else open_device(arguments.device)  # which keeps a GPU's context alive
        yield lambda seed: fuzz(seed, arguments.compile_for or device.kind, arguments)


def _one_thread(session_options):
    options = session_options()
    options.intra_op_num_threads = 1
    return options


def fuzz(seed, device, arguments):
    sample, setting = generate(seed, is_large=arguments.large), Setting.for_seed(seed, device, arguments.tier)
    try:
        oracle = Oracle(sample)
    except Undecidable:
        return Outcome("undecidable")
    plans = tuple(PLANS) if seed // 10 % arguments.plain_every == 0 else ("optimised",)
    plans = tuple(x for x in plans if x != "general" or sample.free_shapes)
    with launched() as kernels, aliasing_seen() as aliasing:
        failure = first_failure(oracle, setting, plans)
    features = {f"{setting.tier} tier", *(f"{plan} plan" for plan in plans), oracle.remark or "onnxruntime agrees"}
    reached = frozenset(features | sample.features | aliasing), frozenset().union(*map(kinds_of, kernels))
    if failure is None:
        return Outcome("passed", *reached)
    if failure.kind == "mismatch" and oracle.is_missed_by_rounding_alone():
        return Outcome("undecidable", report=f"the reference misses the tolerance too\n{failure.detail}")
    if not arguments.no_shrink and failure.kind != "DeviceError":  # after which every run fails
        sample, failure = shrink(sample, failure, setting)
    if arguments.save:
        _save(sample, arguments.save / f"seed-{seed}")
    heading = f"{failure.kind} in the {failure.plan} plan, on the {setting.tier} tier"
    return Outcome("failed", *reached, f"{heading}\n{sample}\n{failure.detail}\n")


def _save(sample, folder):
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(sample.model, folder / "model.onnx")
    for run, feeds in enumerate(sample.feeds):
        np.savez(folder / f"inputs_{run}.npz", **feeds)
