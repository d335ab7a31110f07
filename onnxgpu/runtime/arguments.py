"""Packs a launch's arguments as its kernel's struct expects them."""

from __future__ import annotations

import struct
from collections.abc import Callable
from dataclasses import dataclass, field

from onnxgpu.ir.traverse import Evaluator
from onnxgpu.plan.data import Buffer, FaultSite, FloatValue, Launch, Pointer, SizeBlock, TensorMap
from onnxgpu.runtime.device import Device
from onnxgpu.runtime.faults import FaultRecord
from onnxgpu.runtime.tensor_maps import NBYTES as MAP_BYTES

_STRUCT_ALIGNMENT = 64


@dataclass
class SizeTable:
    """The arguments that change with the symbols. Kernels read them from memory, so a graph outlasts a change."""

    offsets: dict[SizeBlock | TensorMap, int] = field(default_factory=dict)
    nbytes: int = 0

    def add(self, launch: Launch) -> None:
        for argument in launch.arguments:
            if isinstance(argument, SizeBlock | TensorMap) and argument not in self.offsets:
                if isinstance(argument, SizeBlock):
                    self.offsets[argument] = self.nbytes
                    self.nbytes += 8 * len(argument.sizes)
                elif argument.is_symbolic:
                    self.offsets[argument] = self.nbytes + -self.nbytes % MAP_BYTES
                    self.nbytes = self.offsets[argument] + MAP_BYTES

    def contents(self, device: Device, address_of: Callable[[Buffer], int], evaluate: Evaluator) -> bytes:
        table = bytearray(self.nbytes)
        for argument, offset in self.offsets.items():
            if isinstance(argument, SizeBlock):
                struct.pack_into(f"{len(argument.sizes)}q", table, offset, *map(evaluate.integer, argument.sizes))
            else:
                table[offset : offset + MAP_BYTES] = device.encode_tensor_map(
                    argument, address_of(argument.buffer), evaluate
                )
        return bytes(table)


def pack(
    launch: Launch,
    device: Device,
    address_of: Callable[[Buffer], int],
    faults: FaultRecord,
    table: SizeTable | None = None,
    table_address: int = 0,
) -> bytes:
    packed = bytearray()
    for argument in launch.arguments:
        if isinstance(argument, Pointer):
            packed += struct.pack("Q", address_of(argument.buffer))
        elif isinstance(argument, FloatValue):
            packed += struct.pack("f", argument.value)
        elif isinstance(argument, FaultSite):
            packed += faults.site(argument.node)
        elif table is not None and argument in table.offsets:
            packed += struct.pack("Q", table_address + table.offsets[argument])
        else:
            assert isinstance(argument, TensorMap)
            packed += device.encode_tensor_map(argument, address_of(argument.buffer), Evaluator({}))
    return bytes(packed) + bytes(_STRUCT_ALIGNMENT - len(packed) % _STRUCT_ALIGNMENT)
