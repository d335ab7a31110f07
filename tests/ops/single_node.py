"""Runs one node with a chosen mix of constant and fed operands, and compares it with a reference."""

import os
from dataclasses import dataclass

import numpy as np
import pytest
from onnx import helper

import onnxgpu
from onnxgpu.errors import ModelError
from onnxgpu.validation.reference import evaluate, evaluate_with_onnxruntime
from tests.graphs import assert_same, check_session, model_of


def seeds(count):
    """Runs a test for each `seed`; ONNXGPU_TEST_SEEDS multiplies their number."""
    return pytest.mark.parametrize("seed", range(count * int(os.environ.get("ONNXGPU_TEST_SEEDS", "1"))))


@dataclass(frozen=True)
class Constant:
    value: np.ndarray


def either(draw, value):
    """Constant or fed."""
    return value if value is None else draw.pick(value, Constant(value))


class Single:
    """Operands and attributes that are None are left out. Operand k is called xk, and x0 has free sizes."""

    def __init__(self, op_type, *operands, outputs="y", opset=22, **attributes):
        names = ["" if x is None else f"x{k}" for k, x in enumerate(operands)]
        named = {name: x for name, x in zip(names, operands, strict=True) if name}
        self.feeds = {name: x for name, x in named.items() if not isinstance(x, Constant)}
        constants = {name: x.value for name, x in named.items() if isinstance(x, Constant)}
        results = ["" if name == "-" else name for name in outputs.split()]
        subject = helper.make_node(op_type, names, results, name="subject", **attributes)
        free = {"x0": [f"size{axis}" for axis in range(self.feeds["x0"].ndim)]} if "x0" in self.feeds else None
        self.model = model_of([subject], self.feeds, constants, " ".join(results), opset, free)

    def session(self, device, **options):
        return onnxgpu.Session(self.model, device=device, **{"precision": "fp32", **options})

    def run(self, device):
        with self.session(device) as session:
            return session.run(None, self.feeds)

    def check(self, device, tolerance=None, oracle=evaluate, **options):
        with self.session(device, **options) as session:
            outputs = session.run(None, self.feeds)
            for got, want in zip(outputs, oracle(self.model, self.feeds).outputs.values(), strict=True):
                assert_same(got, np.asarray(want), tolerance)
            return session.statistics

    def check_with_onnxruntime(self, device, tolerance=None):
        return self.check(device, tolerance, evaluate_with_onnxruntime)

    def plans_for(self, device, changes, tolerance=None):
        """Checks a run with each change to the feeds, and gives how many times those after the second were planned."""
        with self.session(device) as session:
            counts = []
            for change in changes:
                check_session(session, self.model, self.feeds | change, tolerance)
                counts.append(session.statistics.plans)
            return counts[-1] - counts[1]

    def assert_refused(self, device, message):
        with pytest.raises(ModelError, match=f"subject.*{message}"):
            self.run(device)
