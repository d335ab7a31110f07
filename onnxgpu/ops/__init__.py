"""ONNX operator -> primitives, one module a family. docs/architecture.md says how to add one."""

import importlib
import pkgutil

from onnxgpu.ops.registry import apply

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)  # which registers its operators

__all__ = ["apply"]
