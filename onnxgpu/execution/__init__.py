"""Runs a Plan."""

from onnxgpu.execution.steps import Step
from onnxgpu.execution.walk import Execution, Shared, still_open

__all__ = ["Execution", "Shared", "Step", "still_open"]
