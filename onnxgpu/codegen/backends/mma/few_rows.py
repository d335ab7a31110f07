"""GEMMs of a few rows with constant weights, on mma.sync (kernels/mma/few_rows_gemm.cuh)."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass

from onnxgpu.codegen.backends.mma.instructions import WarpGenerator
from onnxgpu.codegen.epilogue import Epilogue, reads_pairs
from onnxgpu.codegen.group import reads_in
from onnxgpu.codegen.lanes import Lanes
from onnxgpu.codegen.packed_weights import FRAGMENT_K, FRAGMENT_N, INPUT, TOTAL, FewRowsProduct, prologue_variables
from onnxgpu.codegen.product import Product
from onnxgpu.codegen.rows import is_weight
from onnxgpu.codegen.structs import define_part, define_tile
from onnxgpu.codegen.writer import KernelWriter
from onnxgpu.ir.expr import TRUE, Expr, held, index
from onnxgpu.ir.quantized_weights import OCTET
from onnxgpu.ir.traverse import Substitution, substitute
from onnxgpu.plan.data import Launch

SHARED_BYTES = 47 * 1024  # which a kernel may declare, less the prologue's totals
MOST_STAGED_ROWS = 4
MOST_STAGED_REGISTERS = 40  # of each thread, for its share of A


@dataclass(frozen=True)
class Tile:
    """A block's groups of 16 columns, its warps, and the steps along K that each has in flight."""

    groups: int
    warps: int
    loads: int
    is_staged: bool  # whether A goes through shared memory

    def __str__(self) -> str:
        return f"{FRAGMENT_N * self.groups} columns {self.warps} warps {self.loads} loads{' staged' * self.is_staged}"


class FewRowsGemm(WarpGenerator[Tile]):
    product: FewRowsProduct
    template, headers = "FewRowsGemm", ("mma.cuh", "few_rows_gemm.cuh")
    tuned_tiles = 8

    @staticmethod
    def can_read(product: Product, operand: int, read: Expr) -> bool:
        return True

    @property
    def _stored_groups(self) -> int:
        return -(-self.product.weights.columns // FRAGMENT_N)

    @property
    def _is_gated(self) -> bool:
        return reads_pairs(self.problem, self.stores)

    def _staging_registers(self, tile: Tile) -> int:
        """Returns how many registers of each thread hold its octets of A, and the constants of the prologue."""
        product = self.product
        constants = sum(read.attr.dtype.itemsize for read in reads_in(self.expressions[len(product.operands) :]))
        octets = -(-product.weights.steps // (4 * tile.warps))
        return 2 * octets * (product.most_rows * product.operands[0].dtype.itemsize + constants) * tile.is_staged

    def _registers(self, tile: Tile) -> int:
        """Returns an estimate of a thread's registers, which also bounds them, so that more blocks are resident."""
        rows = self.product.most_rows
        row_groups = -(-rows // 8)
        held_per_fragment = tile.loads * self.product.weights.registers + 4 * row_groups
        for_a = max(self._staging_registers(tile), 8) + 6 * (rows - 1) if tile.is_staged else 8 + 24 * row_groups
        return max(64, 24 + tile.groups * held_per_fragment + for_a)

    def _shared_bytes(self, tile: Tile) -> int:
        product = self.product
        staged = (product.weights.steps * FRAGMENT_K + 4 * OCTET) * product.element.itemsize * tile.is_staged
        return product.most_rows * (staged + 32 + tile.warps * (FRAGMENT_N * tile.groups + 4) * 4)

    def _fits(self, tile: Tile) -> bool:
        most_registers = min(200, 2048 // -(-tile.warps // 4) // 4)
        has_room = self._registers(tile) <= most_registers and self._shared_bytes(tile) <= SHARED_BYTES
        return has_room and self._staging_registers(tile) <= MOST_STAGED_REGISTERS

    def _wanted(self) -> Tile:
        """Returns the tile that was quickest on an H100 for such sizes, between the other products of a decoder."""
        product, multiprocessors = self.product, self.context.options.target.multiprocessors
        steps, rows = product.weights.steps, product.most_rows
        is_staged = rows <= MOST_STAGED_ROWS
        # Each block reads all of A, so with more rows it takes more columns, if that leaves no multiprocessor idle.
        is_wide = rows > 1 and self._stored_groups > (8 if is_staged else 1.8) * multiprocessors
        groups = 2 if is_wide or self._is_gated else 1
        waves = self._stored_groups / groups / multiprocessors
        if not is_staged and product.weights.encoding is None and groups > 1:
            return Tile(groups, 16, 1, False)
        is_deep = steps >= 64 and waves <= (2 if is_staged else 1)
        # Blocks that are few, or that come in many waves, gain from having more in flight.
        is_few = waves <= (1 if product.weights.encoding or is_deep else 2)
        loads = 4 if is_staged and (is_few or waves > 16) else 2
        return Tile(groups, 16 if is_deep else 8, loads, is_staged and not (is_deep and waves <= 1))

    def tiles(self) -> list[Tile]:
        """Returns the tiles that fit, those nearest to the wanted one first."""
        product, wanted = self.product, self._wanted()
        steps, stagings = product.weights.steps, (True,) if product.others else (True, False)
        tiles = [
            Tile(groups, min(warps, steps), min(loads, -(-steps // warps)), is_staged)
            for groups, warps, loads, is_staged in itertools.product((1, 2, 4), (4, 8, 16), (1, 2, 4, 8), stagings)
            if groups <= self._stored_groups and (not is_staged or product.most_rows <= MOST_STAGED_ROWS)
        ]

        def distance(tile: Tile) -> float:
            ratios = tile.groups / wanted.groups, tile.warps / wanted.warps, tile.loads / wanted.loads
            groups, warps, loads = (abs(math.log2(ratio)) for ratio in ratios)
            return 3 * groups + 2 * warps + loads + 1.5 * (tile.is_staged != wanted.is_staged)

        return sorted(filter(self._fits, dict.fromkeys(tiles)), key=distance) or [Tile(1, 16, 1, stagings[-1])]

    def _write_operands(self, writer: KernelWriter) -> None:
        product, row, lanes = self.product, self.problem.row, Lanes(OCTET)
        x, prologue = product.operands[0], self.expressions[len(product.operands) :]
        octet, k = lanes.spread("k", x.extents[1])
        element = substitute(self.expressions[0], x.variables, (row, k))
        variables = prologue_variables(x)
        place = Substitution(zip((*variables, held(INPUT, x.dtype, *variables)), (row, k, element), strict=True))
        *terms, value = place.all(prologue) or (element,)
        is_inside = TRUE if x.shape[1] % OCTET == 0 else k < x.extents[1]
        reads = lanes.fetchable((*terms, value), is_inside is not TRUE)
        is_early = [bool(prologue) and is_weight(x) and row not in x.variables for x in reads]
        constants, inputs = ([x for x, y in zip(reads, is_early, strict=True) if y is early] for early in (True, False))
        is_as_stored = inputs == [value] and lanes.vary(value) and value.attr.dtype is product.element
        with define_part(
            writer,
            "Operands",
            {},
            MOST_ROWS=product.most_rows,
            STEPS=product.weights.steps,
            OCTETS=int(octet.extent.attr),
            STORED_GROUPS=self._stored_groups,
            PACKED_LANES=max(product.weights.packing.lanes, 2),
            TOTALS=len(terms),
            IS_AS_STORED=is_as_stored and product.element.itemsize == 2,
        ) as part:
            product.write_weights(part, self.expressions)
            fetched = lanes.define_fetch(part, "Constant", "Index k", constants)
            fetched |= lanes.define_fetch(part, "Input", "Index m, Index k", inputs)
            known = "Index m, Index k, const ConstantValues& constants, const InputValues& inputs, const float* totals"
            totals = {f"{TOTAL}{number}": f"totals[{number}]" for number in range(len(terms))}
            with part.nested(f"DEVICE void add_terms(int number, {known}, float& total)", totals) as body:
                body.fetched.update(fetched)
                for number, term in enumerate(terms):
                    with body.nested(f"if (number == {number})") as case, lanes.loop(case, (term,), is_inside) as lane:
                        lane.line(f"total += {lane.value(term)};")
            with part.nested(f"DEVICE void octet_of_a({known}, float* values)", totals) as body:
                body.fetched.update(fetched)
                with lanes.loop(body, (value,), is_inside) as lane:
                    lane.line(f"values[lane] = {lane.value(value)};")

    def launch(self, tile: Tile) -> Launch:
        problem, writer, threads = self.problem, KernelWriter(self.context), 32 * tile.warps
        writer.text.line('#include "packed_weights.cuh"')
        define_tile(writer, THREADS=threads, GROUPS=tile.groups, LOADS=tile.loads, STAGED=tile.is_staged)
        self._write_operands(writer)
        Epilogue(problem, self.stores, 1).write(writer)
        blocks_per_sm = max(1, 512 // (-(-tile.warps // 4) * self._registers(tile)))
        return self.launch_of(writer, tile, index(-(-self._stored_groups // tile.groups)), threads, blocks_per_sm)

    def _summary(self, tile: Tile) -> tuple[str, str, Expr]:
        family, detail, flops = super()._summary(tile)
        notes = ", few rows" + ", gated" * self._is_gated + ", with a prologue" * bool(self.product.others)
        return family, detail.replace(", tile", f"{notes}, tile"), flops
