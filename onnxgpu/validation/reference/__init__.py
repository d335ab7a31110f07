"""The values that `validate` compares against. Shares no code with the compiler, so it cannot share its bugs."""

from onnxgpu.validation.reference.evaluation import Evaluation
from onnxgpu.validation.reference.interpreter import evaluate
from onnxgpu.validation.reference.with_onnxruntime import evaluate_with_onnxruntime

__all__ = ["Evaluation", "evaluate", "evaluate_with_onnxruntime"]
