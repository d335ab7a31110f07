"""Packs a launch's arguments as its kernel's struct expects them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Mapping

from onnxgpu.devices.queue import CommandQueue
from onnxgpu.ir.traverse import Evaluator
from onnxgpu.plan.data import Argument, Buffer, FaultSite, FloatValue, Launch, NextWeights, Pointer, TensorMap

_STRUCT_ALIGNMENT = 64


def pack(
    launch: Launch,
    queue: CommandQueue,
    address_of: Callable[[Buffer], int],
    table_offsets: Mapping[Argument, int] | None = None,
    table_address: int = 0,
) -> bytes:
    """The kernel's argument struct. An argument that is in the table is passed as its address there."""
    packed = bytearray()
    for argument in launch.arguments:
        if table_offsets and argument in table_offsets:
            packed += struct.pack("Q", table_address + table_offsets[argument])
        elif isinstance(argument, Pointer):
            packed += struct.pack("Q", address_of(argument.buffer))
        elif isinstance(argument, FloatValue):
            packed += struct.pack("f", argument.value)
        elif isinstance(argument, FaultSite):
            packed += queue.faults.site(argument.node)
        elif isinstance(argument, NextWeights):
            packed += struct.pack("QQ", address_of(argument.buffer) if argument.buffer else 0, argument.nbytes)
        else:
            assert isinstance(argument, TensorMap)
            numbers = list(map(Evaluator({}).integer, argument.expressions))
            packed += queue.device.encoder_for(argument).encode(address_of(argument.buffer), numbers)
    return bytes(packed) + bytes(_STRUCT_ALIGNMENT - len(packed) % _STRUCT_ALIGNMENT)
