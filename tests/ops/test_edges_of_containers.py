"""Scans and sequences at sizes and ranks that they seldom get."""

import numpy as np
from onnx import helper

from onnxgpu.errors import UnsupportedError
from tests.graphs import node
from tests.ops.lone_node import counting, ints, refuses, run


def running_sum():
    values = [[helper.make_empty_tensor_value_info(x) for x in names] for names in (("total", "x"), ("new", "shown"))]
    return helper.make_graph([node("Add", "total x", "new"), node("Identity", "new", "shown")], "body", *values)


def batched(batch):
    operands = None, counting(batch, 2), counting(batch, 3, 2)
    return ("Scan", *operands), {"outputs": "y sums", "opset": 8, "body": running_sum(), "num_scan_inputs": 1}


def test_a_scan_of_an_empty_batch(device):
    arguments, attributes = batched(0)
    outputs = run(device, *arguments, **attributes)
    assert [(x.shape, x.dtype) for x in outputs] == [((0, 2), np.float32), ((0, 3, 2), np.float32)]


def test_a_batch_too_large_to_plan_row_by_row_is_refused(device):
    arguments, attributes = batched(5000)
    refuses(device, "opset 9 or later", *arguments, error=UnsupportedError, **attributes)


def test_a_matrix_of_lengths_is_refused(device):
    refuses(device, "a scalar or a vector", "SplitToSequence", counting(4), ints([[2, 2]]))
