"""Packs a launch's arguments as its kernel's struct expects them."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable

from onnxgpu.ir.compiled import values_of
from onnxgpu.ir.expr import Number
from onnxgpu.ir.traverse import Evaluator, Values
from onnxgpu.plan.data import Buffer, FaultSite, FloatValue, Launch, Pointer, SizeBlock, TensorMap
from onnxgpu.runtime.device import Device
from onnxgpu.runtime.faults import FaultRecord
from onnxgpu.runtime.tensor_maps import NBYTES as MAP_BYTES

_STRUCT_ALIGNMENT = 64


class SizeTable:
    """The arguments that change with the symbols. Kernels read them from memory, so a graph outlasts a change."""

    def __init__(self, launches: Iterable[Launch]) -> None:
        arguments = dict.fromkeys(
            x for launch in launches for x in launch.arguments if isinstance(x, SizeBlock | TensorMap)
        )
        self._maps = [x for x in arguments if isinstance(x, TensorMap) and x.is_symbolic]
        blocks = [x for x in arguments if isinstance(x, SizeBlock)]
        self.offsets: dict[object, int] = {x: number * MAP_BYTES for number, x in enumerate(self._maps)}
        self.nbytes = len(self._maps) * MAP_BYTES
        for block in blocks:
            self.offsets[block] = self.nbytes
            self.nbytes += 8 * len(block.sizes)
        self._sizes = values_of(tuple(size for block in blocks for size in block.sizes))
        self._map_sizes = values_of(
            tuple(dict.fromkeys(x for recipe in self._maps for x in recipe.expressions if x.symbolic))
        )
        self._encoded: tuple[tuple[Number, ...], bytes] = ((), b"")  # in decoding, the maps' sizes seldom change

    def contents(self, device: Device, address_of: Callable[[Buffer], int], values: Values) -> bytes:
        if (key := self._map_sizes(values)) != self._encoded[0]:
            evaluate = Evaluator(values)
            self._encoded = (
                key,
                b"".join(device.encode_tensor_map(x, address_of(x.buffer), evaluate) for x in self._maps),
            )
        sizes = self._sizes(values)
        return self._encoded[1] + struct.pack(f"{len(sizes)}q", *sizes)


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
