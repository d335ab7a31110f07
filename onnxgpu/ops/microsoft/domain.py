"""Registers operators of this domain. The onnx package has no schemas for them, so each states its inputs' types."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from onnxgpu.errors import UnsupportedError
from onnxgpu.ir.dtypes import INT32, INT64
from onnxgpu.ops.registry import Lowering
from onnxgpu.ops.signatures import FLOATS, TypeVariable, typed_op

_Function = TypeVar("_Function", bound=Lowering)

ANY_FLOAT = TypeVariable("", FLOATS)
INTEGER = TypeVariable("", (INT32, INT64))


def microsoft_op(name: str, *inputs: TypeVariable) -> Callable[[_Function], _Function]:
    return typed_op(name, domain="com.microsoft", inputs=inputs)


def refuse(**features: object) -> None:
    """Fails on the first input that is given or condition that holds."""
    for name, value in features.items():
        if value:
            raise UnsupportedError(f"{name} is not supported; export the model without it")
