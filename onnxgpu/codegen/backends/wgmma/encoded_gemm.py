"""GEMMs with encoded weights on wgmma (kernels/wgmma/wgmma_encoded_gemm.cuh)."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxgpu.codegen.backends.wgmma import gemm_tiles, tma
from onnxgpu.codegen.backends.wgmma.gemm import WgmmaGemm
from onnxgpu.codegen.packed_weights import FRAGMENT_N, EncodedProduct
from onnxgpu.codegen.product import Product
from onnxgpu.codegen.structs import define_part
from onnxgpu.codegen.writer import KernelWriter
from onnxgpu.ir.expr import Expr, index

PRODUCER_REGISTERS, CONSUMER_REGISTERS = 104, 200  # together, what three warpgroups start with
_FETCHED_REGISTERS = 48  # of the producer's, for codes and scales
_MOST_DEPTH = 4
_BORROWED_REGISTERS = 8  # of the spare ones, by the epilogue's loads: a narrower tile is bound by shared memory


@dataclass(frozen=True)
class Tile(gemm_tiles.Tile):
    """A tile of two consumer warpgroups, which leave more registers to the producer."""

    @property
    def register_limit(self) -> int:
        return CONSUMER_REGISTERS


TILES = (
    *(Tile(2, 1, columns) for columns in (64, 128, 256)),
    *(Tile(2, 2, columns) for columns in (64, 128)),
    *(Tile(2, slabs, columns, ping_pong=True) for slabs, columns in ((1, 64), (1, 128), (2, 128))),
)


class Operands(tma.Operands):
    """A as a tensor map describes it, and the weights' codes and scales."""

    product: EncodedProduct

    def write(self, writer: KernelWriter, tile: gemm_tiles.Tile) -> None:
        writer.text.line('#include "packed_weights.cuh"')
        sizes = {"steps": self.steps, "stored_columns": index(self.product.weights.columns)}
        with define_part(writer, "Operands", sizes, IS_BATCHED=False, B_IS_PACKED=True, B_IS_N_MAJOR=False) as part:
            self.product.write_weights(part, self.reads)
            part.line("DEVICE const TensorMap* map_of_a() { return acquire_map(p.a); }")
            header = "DEVICE void copy_a(const TensorMap* map, Destination to, Index batch, Index m, Index step)"
            with part.nested(header) as body:
                writer.tensor_map("a", self._copy_a(body, tile))


class WgmmaEncodedGemm(WgmmaGemm):
    product: EncodedProduct
    template, headers = "WgmmaEncodedGemm", ("hopper.cuh", "wgmma_encoded_gemm.cuh")
    operands_type = Operands
    starts_successor_at_once = True

    @staticmethod
    def can_read(product: Product, operand: int, read: Expr) -> bool:
        return operand > 0 or tma.has_tensor_map(product, operand, read)

    def _step_registers(self, tile: gemm_tiles.Tile) -> int:
        return -(-tile.columns // (4 * FRAGMENT_N)) * self.product.weights.registers

    def _estimate(self, tile: gemm_tiles.Tile) -> float:
        """Returns the busiest block's cycles on an H100. A step takes as long as its products or its decoding."""
        work, multiprocessors = self.work, self.context.options.target.multiprocessors
        rounds = math.ceil(tile.count(work) / multiprocessors)
        step = max(tile.rows * tile.columns / 23, 130 + 6.3 * tile.columns + tile.rows)
        epilogue = tile.rows * tile.columns * work.epilogue_bytes / 24
        return rounds * work.steps * step + epilogue * rounds

    def _has_registers_for(self, tile: gemm_tiles.Tile) -> bool:
        during, after = self._free_registers(tile)
        return during >= 0 and self._held_at_once(tile)[1] <= after + _BORROWED_REGISTERS

    def tiles(self) -> list[gemm_tiles.Tile]:
        fitting = [x for x in TILES if self._step_registers(x) <= _FETCHED_REGISTERS and self._has_registers_for(x)]
        return sorted(fitting, key=self._estimate) or [TILES[0]]

    def _is_persistent(self, tile: gemm_tiles.Tile) -> bool:
        return True

    def _more_constants(self, tile: gemm_tiles.Tile) -> dict[str, int]:
        depth = max(1, min(_MOST_DEPTH, _FETCHED_REGISTERS // self._step_registers(tile)))
        return {"DEPTH": depth, "PRODUCER_REGISTERS": PRODUCER_REGISTERS, "CONSUMER_REGISTERS": CONSUMER_REGISTERS}
