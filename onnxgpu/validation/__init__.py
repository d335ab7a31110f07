"""Checks what a device computes against a reference, and finds the node at fault. docs/validate.md has the rules."""

from onnxgpu.validation.comparison import Comparison, Tolerance
from onnxgpu.validation.folders import Case, find_cases, read_case, read_expected
from onnxgpu.validation.report import Fault, NodeCheck, NonFinite, Report
from onnxgpu.validation.verdict import check_options, validate

__all__ = [
    "Case",
    "Comparison",
    "Fault",
    "NodeCheck",
    "NonFinite",
    "Report",
    "Tolerance",
    "check_options",
    "find_cases",
    "read_case",
    "read_expected",
    "validate",
]
