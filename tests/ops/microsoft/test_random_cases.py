"""Seeded nodes of every com.microsoft operator, against ONNX Runtime. `python -m tests.ops.microsoft` runs more."""

import subprocess
import sys
from functools import cache, partial
from pathlib import Path

import numpy as np
import pytest

from onnxgpu.ops.host import HOST_OPERATORS
from onnxgpu.ops.registry import LOWERINGS
from onnxgpu.validation.reference.registry import MICROSOFT, OVERRIDES
from tests.ops.microsoft.cases import GENERATORS, RARE, WEIGHTS, Case, drawn_case
from tests.ops.microsoft.compare import answered, disagreements, through_lowering, through_reference
from tests.ops.microsoft.oracle import NoAnswerError, Oracle
from tests.support.graphs import random
from tests.support.oracles import HAS_RECENT_ORACLE

# Each of these is multiplied by the operator's weight.
CASES = 12
LEAST_COMPARED = 6
LOWERED = 2
RECENT = {
    *("GatedDeltaNet", "BranchwiseRMSNorm", "HyperConnectionPreMix", "HyperConnectionPostMix", "ScaledSiLU"),
    *("MoEGroupRouter", "NGramHashMapping", "VarlenNGramHashMapping", "VarlenCausalConvWithState"),
}

each_operator = pytest.mark.parametrize(
    "op_type", [pytest.param(name, marks=[pytest.mark.slow] * (name in RARE)) for name in sorted(GENERATORS)]
)


@pytest.fixture(scope="module")
def oracle():
    with Oracle() as running:
        yield running


@pytest.fixture(scope="module")
def answers_for(oracle):
    @cache
    def answers(op_type):
        if op_type in RECENT and not HAS_RECENT_ORACLE:
            pytest.skip("before 1.32, ONNX Runtime has no CPU kernel for this operator")
        return answered(oracle, op_type, range(CASES * WEIGHTS[op_type]))[0]

    return answers


def test_every_operator_has_a_generator_and_a_reference():
    lowered, referenced = (
        {name for domain, name in registry if domain == MICROSOFT}
        for registry in ([*LOWERINGS, *HOST_OPERATORS], OVERRIDES)
    )
    assert lowered == GENERATORS.keys() == referenced


@each_operator
def test_the_reference_agrees(answers_for, op_type):
    answers = answers_for(op_type)
    assert sum(0 not in case.sizes for case, _ in answers) >= LEAST_COMPARED * WEIGHTS[op_type]
    lines = [line for answer in answers for line in disagreements(through_reference, [answer])]
    assert not lines, "\n".join(lines)


@each_operator
def test_the_lowering_agrees(device, answers_for, op_type):
    filled = [answer for answer in answers_for(op_type) if 0 not in answer[0].sizes]
    empty = [answer for answer in answers_for(op_type) if 0 in answer[0].sizes]
    assert len(filled) >= LOWERED * WEIGHTS[op_type]
    chosen = filled[: LOWERED * WEIGHTS[op_type]] + empty[: WEIGHTS[op_type]]
    lines = disagreements(partial(through_lowering, device), chosen)
    assert not lines, "\n".join(lines)


def test_gated_delta_net_agrees_with_the_reference_also_with_no_tokens(device):
    """ONNX Runtime refuses the last two of these, and its older releases all."""
    cases = [drawn_case("GatedDeltaNet", seed) for seed in (0, 1, 2, 3, 5, 11)]
    answers = [(case, through_reference([case])) for case in cases]
    assert not disagreements(partial(through_lowering, device), answers)


def test_fused_causal_attention_skips_no_tile_that_the_last_query_sees(device, oracle, tensor_cores):
    operands = [random(1, length, 64, dtype=np.float16, seed=seed) for seed, length in enumerate((40, 200, 200))]
    case = Case(operands, {"num_heads": 1, "unidirectional": 1}, op_type="MultiHeadAttention")
    assert not disagreements(partial(through_lowering, device), [(case, oracle.outputs(case))])


@each_operator
def test_sizes_of_0_and_1_are_drawn(op_type):
    wanted = {1} if op_type == "Range" else {0, 1}  # whose operands are single values
    assert wanted <= {size for seed in range(CASES * WEIGHTS[op_type]) for size in drawn_case(op_type, seed).sizes}


@pytest.mark.parametrize("op_type", ["MultiHeadAttention", "QLinearAdd"])
def test_a_slightly_wrong_answer_is_reported(answers_for, op_type):
    def wrong(cases):
        return [y + y.dtype.type(1 if y.dtype.kind in "iu" else 0.05) for y in through_reference(cases)]

    answers = [(case, wanted) for case, wanted in answers_for(op_type) if wanted[0].size > 4]
    assert len(disagreements(wrong, answers)) == len(answers) > 0


def test_a_refusal_is_no_answer_and_the_oracle_goes_on(oracle):
    with pytest.raises(NoAnswerError, match="Missing"):
        oracle.microsoft("Missing", np.float32([1]))
    assert oracle.standard("Neg", np.float32([1])) == [-1]


def test_a_crash_ends_only_its_fork():
    crashing = "import os, pickle, worker; worker.outputs_of = lambda *_: os._exit(9)"
    script = f"{crashing}; print(pickle.loads(worker.answer(b'', {{}})))"
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parent, text=True)
    assert printed == "crashed with status 9\n"
