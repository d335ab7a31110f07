"""ONNX file -> Graph: attributes decoded, functions inlined, external weights memory-mapped."""

from onnxgpu.loader.graph import Dimension, Graph, Model, Node, ValueInfo
from onnxgpu.loader.model import load, read_proto
from onnxgpu.loader.schemas import check_node, function_body
from onnxgpu.loader.source import Source

__all__ = [
    "Dimension",
    "Graph",
    "Model",
    "Node",
    "Source",
    "ValueInfo",
    "check_node",
    "function_body",
    "load",
    "read_proto",
]
