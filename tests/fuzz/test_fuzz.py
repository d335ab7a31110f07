"""A first few seeds, and proof that the fuzzer sees miscompiles. `python -m tests.fuzz` runs more."""

import contextlib
import os
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from onnxgpu.ir import algebra, scalar
from onnxgpu.ir.expr import FALSE
from onnxgpu.plan import arena
from onnxgpu.planner.pipeline import PASSES
from onnxgpu.planner.schedule import layout
from onnxgpu.validation.reference import evaluate
from tests.fuzz import pool
from tests.fuzz.generator import generate, is_about_aliasing
from tests.fuzz.indices import Arithmetic
from tests.fuzz.oracle import Oracle, Undecidable
from tests.fuzz.samples import Sample
from tests.fuzz.shrinker import shrink
from tests.fuzz.trial import Setting, first_failure
from tests.support.graphs import model_of, node

SEEDS = range(12)
small = partial(generate, most_steps=4)


def decidable(samples):
    """Yields the oracles of those that have one. A seed's graph changes whenever the fuzzer gains a step."""
    for sample in samples:
        try:
            oracle = Oracle(sample)
        except Undecidable:
            continue
        yield oracle


@pytest.mark.parametrize("seed", [*SEEDS, 32])  # which is about decoding
def test_a_random_graph_is_right(seed, device):
    oracle = next(decidable(map(small, range(seed, seed + 1000, 100))))
    failure = first_failure(oracle, Setting.for_seed(seed, device))
    assert failure is None, f"{oracle.sample}\n{failure.detail}"


def test_a_seed_gives_one_graph():
    assert generate(3).model == generate(3).model != generate(4).model


def first_failing(setting, seeds=SEEDS):
    for oracle in decidable(map(small, seeds)):
        if failure := first_failure(oracle, setting, ["optimised"]):
            assert not oracle.is_missed_by_rounding_alone()
            return oracle.sample, failure
    pytest.fail("the planted fault went unseen")


def test_a_buffer_that_is_reused_too_early_is_caught(monkeypatch, device):
    lifetimes = arena.lifetimes
    monkeypatch.setattr(
        arena, "lifetimes", lambda launches: {x: (first, first) for x, (first, _) in lifetimes(launches).items()}
    )
    assert first_failing(Setting(device, "portable"))[1].kind == "mismatch"


def test_a_wrong_stride_is_caught_and_shrunk(monkeypatch):
    monkeypatch.setenv("ONNXGPU_VERIFY_IR", "0")  # which would find it first
    strides_of = layout.strides_of

    def one_short(*arguments):
        strides, nbytes = strides_of(*arguments)
        return tuple(x - 1 if axis == 0 and x.low > 1 else x for axis, x in enumerate(strides)), nbytes

    monkeypatch.setattr(layout, "strides_of", one_short)
    setting = Setting("host", "portable")  # a GPU would refuse the alignment
    sample, failure = shrink(*first_failing(setting), setting)
    assert failure.kind == "mismatch"
    assert len(sample.live_nodes) == 1


def overlapping_operands(ir):
    ir.aliases.update({x: replace(at, start=at.start - 1) for x, at in ir.aliases.items() if at.start.low > 0})


def updating_another_buffer(ir):
    for group in ir.groups:
        ir.aliases.pop(group.overwritten, None)


@pytest.mark.parametrize(("fault", "first_seed"), [(overlapping_operands, 12), (updating_another_buffer, 11)])
def test_a_fault_in_aliasing_is_caught(monkeypatch, fault, first_seed):
    monkeypatch.setenv("ONNXGPU_VERIFY_IR", "0")  # which would find it first
    monkeypatch.setitem(PASSES, "aliasing", lambda ir, right=PASSES["aliasing"]: (right(ir), fault(ir)))
    seeds = filter(is_about_aliasing, range(first_seed, first_seed + 100))
    assert first_failing(Setting("host", "portable"), seeds)[1].kind == "mismatch"


def softmax_with_a_tie(row):
    """In one row two scores near 365 differ by 1.3, where float16 has steps of 0.25. The others have a clear winner."""
    x, weights = np.tile(np.float32([365.1, 3.3]), (256, 1)), {"w": np.float32(1.0001)}
    x[row, 1] = 363.8
    nodes = node("Mul", "x w", "s"), node("Softmax", "s", "y")
    outputs = evaluate(model_of(nodes, {"x": x}, weights, "s y"), {"x": x}).outputs
    return Sample(nodes, ("y",), weights, ({"x": x, **weights, **outputs},), "fp16")


def test_a_near_tie_that_the_first_trials_miss_is_told_from_a_fault():
    """Which rows the first trials happen to disturb too little depends on their noise alone."""
    oracles = decidable(map(softmax_with_a_tie, range(256)))
    assert any(oracle.is_missed_by_rounding_alone() for oracle in oracles)


def exiting_on_two():
    return contextlib.nullcontext(lambda job: os._exit(7) if job == 2 else -job)


def test_a_job_that_ends_its_process_is_reported_and_the_rest_go_on():
    results = pool.results(exiting_on_two, partial(next, iter([1, 2, 3]), None), 1, 120, bool)
    assert list(results) == [(1, -1), (2, pool.Lost("its process ended with the status 7")), (3, -3)]


def test_index_arithmetic_simplifies_to_the_same_values():
    assert [error for seed in range(100) if (error := Arithmetic(seed).first_error())] == []


def test_a_wrong_simplification_is_caught(monkeypatch):
    monkeypatch.setattr(scalar, "_index_arithmetic", scalar._index_arithmetic.__wrapped__)  # which remembers nothing
    monkeypatch.setattr(algebra, "is_zero", lambda x, right=algebra.is_zero: FALSE if x.low >= 0 else right(x))
    assert any(Arithmetic(seed).first_error() for seed in range(50))
