"""Describes a model, what it needs and how it would run, with no device and no compiler."""

from onnxgpu.inspection.obstacles import Obstacle
from onnxgpu.inspection.planning import PlanReport, dump_kernels
from onnxgpu.inspection.report import Inspection, inspect

__all__ = ["Inspection", "Obstacle", "PlanReport", "dump_kernels", "inspect"]
