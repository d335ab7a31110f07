"""The list of passes that take a segment from primitives to fused groups and their buffers."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextvars import ContextVar

from onnxgpu.planner.passes.attention import fuse_attention
from onnxgpu.planner.passes.bias_tables import tabulate_biases
from onnxgpu.planner.passes.column_pairs import pair_columns
from onnxgpu.planner.passes.donation import update_donated
from onnxgpu.planner.passes.early_quantizers import move_quantizers
from onnxgpu.planner.passes.few_queries import split_keys
from onnxgpu.planner.passes.few_rows import use_few_rows_kernels
from onnxgpu.planner.passes.folded_norms import fold_norms
from onnxgpu.planner.passes.long_scans import split_long_scans
from onnxgpu.planner.passes.masked_keys import skip_masked_keys
from onnxgpu.planner.passes.padded_channels import pad_channels
from onnxgpu.planner.passes.product_order import order_products
from onnxgpu.planner.passes.projections import merge_projections
from onnxgpu.planner.passes.quantized import multiply_codes
from onnxgpu.planner.passes.split_k import split_long_products
from onnxgpu.planner.passes.stacked_terms import reduce_stacked_terms
from onnxgpu.planner.passes.tied_weights import share_packed_tables
from onnxgpu.planner.passes.tiers import choose_tiers
from onnxgpu.planner.passes.weight_order import regroup_weights
from onnxgpu.planner.schedule.aliasing import share_buffers
from onnxgpu.planner.schedule.cache_writes import fuse_cache_writes
from onnxgpu.planner.schedule.direct import use_direct_convolutions
from onnxgpu.planner.schedule.layout import lay_out
from onnxgpu.planner.schedule.quad_sums import move_sums_into_epilogues
from onnxgpu.planner.segment_ir import SegmentIR
from onnxgpu.planner.verifier import Verifier

# Each has the name of its file or folder, in passes/ or in schedule/.
PASSES: dict[str, Callable[[SegmentIR], None]] = {
    "early_quantizers": lambda ir: move_quantizers(ir.graph, ir.options),
    "quantized": lambda ir: multiply_codes(ir.graph, ir.options, ir.remarks),
    "weight_order": lambda ir: regroup_weights(ir.graph),
    "attention": lambda ir: fuse_attention(ir.graph, ir.options, ir.remarks),
    "projections": lambda ir: merge_projections(ir.graph, ir.options, ir.assumptions),
    "column_pairs": lambda ir: pair_columns(ir.graph, ir.options),
    "product_order": lambda ir: order_products(ir.graph, ir.options),
    "padded_channels": lambda ir: pad_channels(ir.graph, ir.options),
    "few_queries": lambda ir: split_keys(ir.graph, ir.options),
    "donation": lambda ir: update_donated(ir.graph, ir.donors, ir.options),
    "few_rows": lambda ir: use_few_rows_kernels(ir.graph, ir.options),
    "tiers": lambda ir: choose_tiers(ir.graph, ir.options, ir.remarks),
    "bias_tables": lambda ir: tabulate_biases(ir.graph, ir.assumptions),
    "masked_keys": lambda ir: skip_masked_keys(ir.graph, ir.assumptions),
    "split_k": lambda ir: split_long_products(ir.graph, ir.context),
    "folded_norms": lambda ir: fold_norms(ir.graph, ir.context),
    "stacked_terms": lambda ir: reduce_stacked_terms(ir.graph, ir.options),
    "long_scans": lambda ir: split_long_scans(ir.graph),
    "tied_weights": lambda ir: share_packed_tables(ir.graph),
    "inline": SegmentIR.inline,
    "fuse": SegmentIR.fuse,
    "aliasing": share_buffers,
    "cache_writes": fuse_cache_writes,
    "quad_sums": move_sums_into_epilogues,
    "layout": lambda ir: lay_out(ir.groups, ir.aliases, ir.destinations, ir.in_memory, ir.context, ir.constant_key),
    "direct": use_direct_convolutions,
}

# Is called after lowering and after each pass, with the step's name.
observer: ContextVar[Callable[[str, SegmentIR], None] | None] = ContextVar("observer", default=None)


def run_passes(ir: SegmentIR) -> None:
    """Runs every pass. With ONNXGPU_VERIFY_IR=1, as in the tests, it verifies the IR after each."""
    verifier = Verifier().check if os.environ.get("ONNXGPU_VERIFY_IR") == "1" else None
    observers = list(filter(None, (observer.get(), verifier)))
    for name in ("lowering", *PASSES):
        if name in PASSES:
            PASSES[name](ir)
        for observe in observers:
            observe(name, ir)
