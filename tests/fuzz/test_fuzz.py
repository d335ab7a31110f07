"""A first few seeds, and proof that the fuzzer sees miscompiles. `python -m tests.fuzz` runs more."""

from functools import partial

import pytest

from onnxgpu.ir import algebra
from onnxgpu.ir.expr import FALSE
from onnxgpu.plan import arena
from onnxgpu.planner import emit
from tests.fuzz.generator import generate
from tests.fuzz.indices import Arithmetic
from tests.fuzz.oracle import PLAIN, Oracle
from tests.fuzz.shrinker import shrink

SEEDS = range(24)
small = partial(generate, most_steps=4)  # each kernel takes a compile


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_is_right(seed, device):
    sample = small(seed)
    failure = Oracle(sample).check(device=device)
    assert failure is None, f"{sample}\n{failure.detail}"


@pytest.mark.parametrize("seed", [7, 9])
def test_a_random_graph_is_right_with_everything_disabled(seed, device):
    assert Oracle(small(seed)).check(device=device, **PLAIN) is None


def test_a_seed_gives_one_graph():
    assert generate(3).model == generate(3).model != generate(4).model


def first_failure(device):
    for seed in SEEDS:
        sample = small(seed)
        if failure := Oracle(sample).check(device=device):
            return sample, failure
    pytest.fail("the planted fault went unseen")


def test_a_buffer_that_is_reused_too_early_is_caught(monkeypatch, device):
    lifetimes = arena.lifetimes
    monkeypatch.setattr(
        arena, "lifetimes", lambda launches: {x: (first, first) for x, (first, _) in lifetimes(launches).items()}
    )
    assert first_failure(device)[1].kind == "mismatch"


def test_a_wrong_stride_is_caught_and_shrunk(monkeypatch):
    strides_of = emit.strides_of

    def one_short(tensor, layout, dtype):
        strides, nbytes = strides_of(tensor, layout, dtype)
        return tuple(x - 1 if axis == 0 and x.low > 1 else x for axis, x in enumerate(strides)), nbytes

    monkeypatch.setattr(emit, "strides_of", one_short)
    sample, failure = shrink(*first_failure("host"), device="host")  # a GPU would refuse the alignment
    assert failure.kind == "mismatch"
    assert len(sample.live_nodes) == 1


def test_index_arithmetic_simplifies_to_the_same_values():
    assert [error for seed in range(100) if (error := Arithmetic(seed).first_error())] == []


def test_a_wrong_simplification_is_caught(monkeypatch):
    monkeypatch.setattr(algebra, "is_zero", lambda x, right=algebra.is_zero: FALSE if x.low >= 0 else right(x))
    assert any(Arithmetic(seed).first_error() for seed in range(50))
