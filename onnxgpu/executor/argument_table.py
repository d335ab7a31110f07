"""The arguments that change from run to run. Kernels read them from device memory, so a graph outlasts a change."""

from __future__ import annotations

import operator
import struct
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxgpu.devices.cuda import tensor_maps
from onnxgpu.devices.device import Device, Encoder
from onnxgpu.executor.buffer_plan import BufferPlan
from onnxgpu.ir.compiled import values_of
from onnxgpu.ir.expr import Number
from onnxgpu.ir.traverse import Values
from onnxgpu.plan.data import Argument, Buffer, Launch, Pointer, SizeBlock, TensorMap

_MAP_WORDS = tensor_maps.NBYTES // 8


class ArgumentTable:
    """The table's layout, in 64-bit words: tensor maps, then sizes, then the address of each numbered buffer."""

    def __init__(self, launches: Iterable[Launch], buffers: BufferPlan) -> None:
        arguments = dict.fromkeys(x for launch in launches for x in launch.arguments)
        self._maps = [x for x in arguments if isinstance(x, TensorMap) and x.is_in_table]
        blocks = [x for x in arguments if isinstance(x, SizeBlock)]
        self.offsets: dict[Argument, int] = {x: 8 * _MAP_WORDS * number for number, x in enumerate(self._maps)}
        words = len(self._maps) * _MAP_WORDS
        for block in blocks:
            self.offsets[block] = 8 * words
            words += len(block.sizes)
        self.first_address, self.nbytes = words, 8 * (words + buffers.count)
        moving = [x for x in arguments if isinstance(x, Pointer) and x.may_move]
        self.offsets |= {x: 8 * (words + buffers.numbers[x.buffer]) for x in moving}
        self._sizes = values_of(tuple(size for block in blocks for size in block.sizes))
        self._pack = struct.Struct(f"{sum(len(block.sizes) for block in blocks) + len(buffers.slots)}q").pack

        # Layers of one shape have maps that differ in their addresses alone, which are added last.
        geometries: dict[tuple[Any, ...], int] = {}
        self._geometry_numbers = [geometries.setdefault(_geometry(x), len(geometries)) for x in self._maps]
        self._distinct_maps = list(dict(zip(self._geometry_numbers, self._maps, strict=True)).values())
        places = {
            x: i
            for i, x in enumerate(
                dict.fromkeys(x for tensor_map in self._distinct_maps for x in tensor_map.expressions)
            )
        }
        self._geometry_sizes = values_of(tuple(places))
        self._geometry_pickers = [
            operator.itemgetter(*map(places.__getitem__, tensor_map.expressions)) for tensor_map in self._distinct_maps
        ]
        self._encoders: list[Encoder] = []
        self._encoded: tuple[tuple[Number, ...], NDArray[np.int64]] | None = None  # in decoding, it seldom changes
        numbered = [(i, buffers.numbers[x.buffer]) for i, x in enumerate(self._maps) if x.buffer.kind != "constant"]
        self._map_starts = np.array([_MAP_WORDS * position for position, _ in numbered], np.intp)
        self._map_buffers = np.array([words + number for _, number in numbered], np.intp)

    def contents(
        self,
        device: Device,
        values: Values,
        slots: Sequence[int],
        scratch: NDArray[np.int64],
        constant_address: Callable[[Buffer], int],
    ) -> bytes:
        """The table for one run. `slots` and `scratch` are the buffers' addresses."""
        numbers = self._pack(*self._sizes(values), *slots) + scratch.tobytes()
        if not self._maps:
            return numbers
        words = np.concatenate((self._maps_for(device, values, constant_address), np.frombuffer(numbers, np.int64)))
        words[self._map_starts] += words[self._map_buffers]
        return words.tobytes()

    def _maps_for(self, device: Device, values: Values, constant_address: Callable[[Buffer], int]) -> NDArray[np.int64]:
        key = self._geometry_sizes(values)
        if self._encoded is None or key != self._encoded[0]:
            self._encoders, numbers = (
                self._encoders or list(map(device.encoder_for, self._distinct_maps)),
                list(map(int, key)),
            )
            pairs = zip(self._encoders, self._geometry_pickers, strict=True)
            geometries = b"".join([encoder.encode_relative(pick(numbers)) for encoder, pick in pairs])
            maps = np.frombuffer(geometries, np.int64).reshape(-1, _MAP_WORDS)[self._geometry_numbers]
            maps[:, 0] += [constant_address(x.buffer) if x.buffer.kind == "constant" else 0 for x in self._maps]
            self._encoded = key, maps.ravel()
        return self._encoded[1]


def _geometry(x: TensorMap) -> tuple[Any, ...]:
    """Returns all of a tensor map but its buffer. Maps that agree in this are encoded once."""
    return x.offset, x.element, x.extents, x.strides, x.box, x.swizzle, x.im2col
