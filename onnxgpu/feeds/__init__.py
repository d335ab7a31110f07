"""Inputs and outputs as people have them: files, literals and generated values, checked against a model."""

from onnxgpu.feeds.assemble import FeedRequest, Feeds, assemble
from onnxgpu.feeds.check import check_names, check_tensor, conform, convert
from onnxgpu.feeds.readers import read_file
from onnxgpu.feeds.summary import Summary, named_tensors, summarize
from onnxgpu.feeds.writers import check_destination, refuse_overwriting, write_outputs, write_whole

__all__ = [
    "FeedRequest",
    "Feeds",
    "Summary",
    "assemble",
    "check_destination",
    "check_names",
    "check_tensor",
    "conform",
    "convert",
    "named_tensors",
    "read_file",
    "refuse_overwriting",
    "summarize",
    "write_outputs",
    "write_whole",
]
