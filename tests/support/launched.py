"""Notes which kernels are launched, by their families and the variants that run different code."""

import contextlib
import re
from unittest import mock

from onnxgpu.devices.cuda.queue import CudaQueue
from onnxgpu.devices.host.queue import HostQueue

# The families that have a variant, and what shows it in the source.
VARIANTS = {
    "split-K": ("wgmma", r"SPLIT_K = [2-8];"),
    "pieces": ("map", r"if \(Index\(blockIdx\.x\) <"),
    "runs": ("wgmma", r"RUN_STEPS = [1-9];"),
    "kept weights": ("wgmma", r"KEEPS_B = true"),
    "multicast": ("wgmma", r"MULTICAST = true"),
    "ping-pong": ("wgmma", r"PING_PONG = true"),
    "three warpgroups": ("wgmma", r"WARPGROUPS = 3;"),
    "im2col": ("wgmma", r"copy_im2col\("),
    "N-major": ("wgmma", r"B_IS_N_MAJOR = true"),
    "tf32": ("wgmma", r"tf32|emulate_wgmma<float,"),
    "int8": ("wgmma mma turing", r"using Accumulator = int32"),
    "unaligned rows": ("wgmma mma turing", r"int LANES = 1;"),
    "planar": ("wgmma mma turing", r"IS_PLANAR = true"),
    "few rows": ("mma turing", r"few_rows_gemm"),
    "prologue": ("mma", r"TOTALS = [12];"),
    "band sums": ("wgmma mma turing", r"band_sum0"),
    "row sums": ("wgmma mma turing", r"row_sum0"),
    "pairs": ("wgmma mma turing", r"sums\[2 \* \w+ \+ 1\]"),
    "encoded": ("wgmma mma turing", r"EncodedWeights<"),
    "levels": ("wgmma mma turing", r"Levels<"),
    "staggered": ("wgmma mma turing", r"EncodedWeights<.*, true>"),
    "warps along K": ("mma turing direct", r"WARPS_K = [2-8];"),
    "splits": ("mma turing portable", r"Index first_(step|k)\(Index batch\) \{\n *const"),
    "computed input": ("direct", r"COMPUTES_A = true"),
    "window": ("direct", r"struct Window "),
    "totals": ("direct", r"struct Totals "),
    "teams": ("direct", r"TEAMS = [23];"),
    "warpgroups": ("direct", r"WarpgroupMultiplier"),
    "turing": ("attention direct", r"Instructions = Turing"),
    "split keys": ("attention", r"KEY_SPLITS = [2-8];"),
    "decode": ("attention", r"mma_decode"),
    "merge": ("attention", r"MergeSplits"),
    "key range": ("attention", r"key_range"),
    "wgmma": ("attention", r"wgmma_attention"),
    "TMA": ("attention", r"wgmma_tma_attention"),
    "portable": ("attention", r"portable_attention"),
    "across threads": ("reduce", r"combine_parts<"),
    "shared rows": ("reduce", r"shared_rows"),
    "held rows": ("reduce", r"held_rows"),
    "held by a cluster": ("reduce", r"cluster_rows"),
    "quantised": ("recurrent", r"QUANTISED = true"),
    "resident": ("recurrent", r"recurrent_resident"),
    "exact": ("recurrent", r"IS_EXACT = true"),
    "cluster": ("recurrent", r"STEPWISE = false;(?s:.*)CLUSTER = ([2-9]|1\d);"),
    "stepwise": ("recurrent", r"STEPWISE = true"),
    "streamed": ("recurrent", r"STREAMS = true"),
    "batched": ("copy", r"batched_copy"),
    "strided": ("copy", r"strided_copy"),
    "free sizes": ("wgmma mma turing portable attention", r"address_in<"),
}


def kinds_of(kernel):
    variants = [
        f"{kernel.family} ({name})"
        for name, (families, sign) in VARIANTS.items()
        if kernel.family in families.split() and re.search(sign, kernel.source)
    ]
    return {kernel.family, *variants}


@contextlib.contextmanager
def launched():
    """Gives a set of kernels, which grows as their launches are made."""
    kernels = set()

    def noting(prepare):
        def prepare_noted(queue, kernel, *arguments, **options):
            call = prepare(queue, kernel, *arguments, **options)

            def noted():
                call()
                kernels.add(kernel)

            return noted

        return prepare_noted

    with (
        mock.patch.object(HostQueue, "prepare", noting(HostQueue.prepare)),
        mock.patch.object(CudaQueue, "prepare", noting(CudaQueue.prepare)),
    ):
        yield kernels
