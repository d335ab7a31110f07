"""Small models that between them launch every kernel family and its variants, in groups of one process each."""

import dataclasses
import itertools
from dataclasses import dataclass, field

import numpy as np

from onnxgpu.codegen.backends.portable.attention import PortableAttention
from onnxgpu.codegen.backends.portable.gemm import Tile as PortableTile
from tests.codegen.test_byte_products import float8_product, requantised
from tests.codegen.test_direct_convolutions import CHAINS, in_teams, such_that
from tests.codegen.test_level_tables import bnb4
from tests.codegen.test_packed_weights import gated_mlp, n_bits, plain
from tests.codegen.test_products import convolution, linear
from tests.codegen.test_shared_rows import group_norm
from tests.codegen.test_stencils import layer as windowed
from tests.ops.microsoft.cases import model_for
from tests.ops.microsoft.test_experts import layer_of_experts
from tests.ops.ml import forests
from tests.ops.ml import support as classical
from tests.ops.test_parallel_loops import bags
from tests.planner.test_attention import heads, masked_attention
from tests.planner.test_bias_tables import by_rows_and_columns
from tests.planner.test_column_pairs import gated, turned
from tests.planner.test_conditioning import conditioned
from tests.planner.test_folded_norms import perceptrons
from tests.planner.test_quantized_products import E4M3, codes, qdq
from tests.planner.test_spared_copies import embeddings
from tests.support import decoders
from tests.support.graphs import model_of, node, random
from tests.support.tiles import (
    FewRowsTile,
    MmaAttentionTile,
    MmaTile,
    TmaAttentionTile,
    WgmmaAttentionTile,
    WgmmaTile,
    implicit_gemms,
    with_tile,
)

HALF = np.float16
FREE_IMAGES = {"x": ["n", 32, "h", "w"]}


@dataclass(frozen=True)
class Case:
    kinds: str  # that it must launch, as tests/support/launched.py names them, with commas between
    model: object
    feeds: dict
    options: dict = field(default_factory=dict)
    tile: object = None
    is_fed_views: bool = False  # its inputs are strided arrays on the device
    donors: dict = field(default_factory=dict)  # the inputs whose arrays are bound to outputs too, by output

    def with_its_tile(self):
        if self.tile is None:
            return implicit_gemms()
        return with_tile(self.tile, PortableAttention if isinstance(self.tile, PortableTile) else None)


def _one(op_type, *operands, outputs="y", opset=21, **attributes):
    """Arrays are inputs, and lists are constants of int64."""
    named = {f"x{i}": x for i, x in enumerate(operands)}
    feeds = {name: x for name, x in named.items() if isinstance(x, np.ndarray)}
    constants = {name: np.array(x) for name, x in named.items() if name not in feeds and x is not None}
    inputs = " ".join("-" if x is None else name for name, x in named.items())
    return model_of([node(op_type, inputs, outputs, **attributes)], feeds, constants, outputs, opset), feeds


def _attention(*sizes, dtype=HALF, free=None):
    feeds = heads(*sizes, dtype) | {"mask": random(sizes[0], 1, 1, sizes[3], dtype=dtype)}
    return masked_attention(feeds, free=free), feeds


def _products(tier, depth=203, small_depth=21):
    options = {"tier": tier}
    unaligned = "portable" if tier == "portable" else f"{tier} (unaligned rows)"
    free = convolution((2, 32, 7, 5), 32, (3, 3), HALF, free=FREE_IMAGES, pads=[1] * 4)
    inputs = random(2, 33, small_depth, dtype=HALF), random(2, small_depth, 19, dtype=HALF)
    return [
        Case(tier, *linear(77, depth, 72, HALF), options),
        Case(unaligned, *linear(70, 72, 131, np.float32), options),
        Case(f"{tier} (free sizes)", *free, options | {"dynamic": ["x"]}),
        Case(tier, *_one("MatMul", *inputs), options),
        Case(unaligned.replace("unaligned rows", "planar"), *convolution((2, 16, 9, 7), 75, (1, 1), HALF), options),
    ]


def _wgmma_variants():
    inputs = _one("MatMul", random(2, 70, 40, dtype=HALF), random(2, 40, 136, dtype=HALF))
    uneven = convolution((2, 40, 9, 7), 40, (3, 2), np.float32, strides=[2, 1], pads=[1, 0, 2, 1])
    return [
        Case("wgmma (N-major)", *inputs, tile=WgmmaTile(2, 1, 64, blocks_per_sm=2)),
        Case("wgmma (im2col), wgmma (tf32)", *uneven, tile=WgmmaTile(1, 1, 64, blocks_per_sm=2)),
        Case("wgmma (im2col)", *convolution((1, 3, 21, 19), 24, (7, 7), HALF, strides=[2, 2], pads=[3] * 4)),
    ]


def _wgmma_rounds():
    """More tiles than blocks, so that both warpgroups work; and more steps than stages, so that the ring wraps."""
    return [
        Case("wgmma (ping-pong)", *linear(128 * 134 + 9, 40, 40, HALF), tile=WgmmaTile(2, 2, 64, True)),
        Case("wgmma (kept weights)", *convolution((1, 16, 135, 131), 8, (4, 3), HALF), tile=WgmmaTile(2, 2, 64, True)),
        Case("wgmma", *linear(150, 840, 136, HALF), tile=WgmmaTile(2, 1, 128)),
        Case("wgmma (three warpgroups)", *linear(200, 392, 200, HALF), tile=WgmmaTile(3, 1, 192)),
    ]


def _wgmma_split():
    return [
        Case("wgmma (split-K)", *linear(70, depth, 72, HALF), tile=tile)
        for depth, tile in (
            (1096, WgmmaTile(1, 1, 64, split_k=2, blocks_per_sm=2)),
            (584, WgmmaTile(1, 1, 64, split_k=8, blocks_per_sm=2)),
            (328, WgmmaTile(2, 1, 96, split_k=4)),
            (1096, WgmmaTile(2, 1, 192, split_k=4)),
        )
    ]


def _wgmma_multicast():
    return [Case("wgmma (multicast)", *linear(300, 584, 136, HALF), tile=WgmmaTile(2, 1, 128, multicast=True))]


def _wgmma_bytes():
    """With float8, a thread passes over each stage once for each piece of its tile."""
    x, w = random(150, 1100).astype(E4M3), random(1100, 136).astype(E4M3)
    return [
        Case("wgmma (int8)", *requantised(70, 584, 128), tile=WgmmaTile(1, 1, 64, split_k=2, blocks_per_sm=2)),
        Case("wgmma (runs)", *float8_product(x, w), tile=WgmmaTile(2, 2, 128, True)),
    ]


def _few_rows():
    """Several rounds, a last step and a last block that are not full, and fewer rows than the kernel could take."""
    free = {"dynamic": ["rows"]}
    return [
        Case("mma (few rows)", *n_bits(3, 600, 67, zeros="packed"), tile=FewRowsTile(2, 4, 2, True)),
        Case("mma (few rows), mma (levels), mma (staggered)", *bnb4(3, 255, 67, block=16)),
        Case("mma (few rows)", *plain(11, 250, 67), free),
        Case("mma (prologue), mma (pairs)", *gated_mlp(3, "layer", width=131), free),
    ]


def _epilogues(tier):
    """Rows and columns that fill no tile."""
    options = {"tier": tier}
    cases = [Case(f"{tier} (pairs)", *build, options) for build in (gated(70, hidden=44), turned(37, "stacked"))]
    return [
        *cases,
        Case(tier, *conditioned(), options),
        Case(f"{tier} (band sums), {tier} (row sums)", *perceptrons(517, is_first=False, count=1, width=96), options),
    ]


def _encoded(tier):
    """More steps than the ring or the decoder's registers hold."""
    builds = n_bits(150, 600, 72, zeros="packed"), n_bits(70, 200, 131, np.float32, bits=8)
    cases = [Case(f"{tier} (encoded)", *build, {"tier": tier}) for build in builds]
    return [*cases, Case(f"{tier} (levels), {tier} (staggered)", *bnb4(40, 191, 24, np.float32), {"tier": tier})]


def _integers(depth):
    product = qdq("MatMul", codes(np.uint8, 2, 9, depth), codes(np.int8, depth, 24), 1, (24,), w_zero=1)
    return Case("mma (int8)", *product, {"tier": "mma"})


def _splits(tier):
    """A long K: across blocks, and across the warps of one, with more steps than the ring holds."""
    cases = [Case(f"{tier} (splits)", *linear(37, 16384, 40, HALF), {"tier": tier})]
    in_block = Case(f"{tier} (warps along K)", *linear(37, 712, 40, HALF), {"tier": tier}, MmaTile(2, 1, 16, 32, 4))
    return cases + [in_block] * (tier != "portable")


def _turing():
    """What differs from mma: copies through registers, also of partial chunks, and the smaller instructions."""
    options = {"tier": "turing"}
    return [
        *(case for case in _products("turing") if case.feeds.get("x", random(dtype=HALF)).dtype == HALF),
        dataclasses.replace(_integers(41), kinds="turing (int8)", options=options),
        Case("turing (unaligned rows)", *linear(70, 72, 131, HALF), options),
        Case("turing (few rows)", *n_bits(3, 600, 67, zeros="packed"), options),
        Case("turing (encoded)", *n_bits(150, 600, 72, zeros="packed"), options),
        Case("turing (levels), turing (staggered)", *bnb4(40, 191, 24), options),
        Case("attention (turing)", *_attention(1, 2, 70, 133, 20), options, MmaAttentionTile(4, 1, 32)),
        Case("attention (turing), attention (decode)", *_attention(1, 2, 1, 333, 24), options),
    ]


def _partial_chunks():
    """Rows that end inside a 16-byte chunk, after whole words and after one, two and three bytes of another."""
    return [*_products("mma")[::3], *map(_integers, (40, 41, 47)), Case("attention", *_attention(1, 2, 20, 37, 20))]


def _attentions():
    free = {"k": [1, 2, "keys", 24], "v": [1, 2, "keys", 24], "mask": [1, 1, 1, "keys"]}
    return [
        Case("attention", *_attention(1, 2, 70, 133, 40), tile=MmaAttentionTile(4, 1, 32)),
        Case("attention (split keys)", *_attention(1, 2, 20, 150, 20, dtype=np.float32)),
        Case("attention (free sizes)", *_attention(1, 2, 1, 37, 24, free=free), {"dynamic": ["keys"]}),
    ]


def _masked_attentions():
    mask = np.where(abs(np.arange(333) - 3 * np.arange(70)[:, None]) < 50, 0, -np.inf).astype(HALF)
    feeds = heads(1, 4, 70, 333, 64, HALF) | {"mask": mask}
    return [
        Case("attention (key range)", masked_attention(feeds), feeds, {"tier": x}) for x in ("wgmma", "mma", "portable")
    ]


def _wgmma_attentions():
    """More keys than the stages hold, so that the ring wraps."""
    tiles = WgmmaAttentionTile(2, 64, 4, True), WgmmaAttentionTile(1, 64, 2, False)
    cases = [Case("attention (wgmma)", *_attention(1, 2, 70, 333, 64), tile=tile) for tile in tiles]
    cases.append(Case("attention (wgmma)", *by_rows_and_columns(32), tile=tiles[1]))
    partial = [Case("attention (wgmma)", *_attention(1, 2, 70, 37, size), tile=tiles[1]) for size in (61, 30)]
    return [*cases, *partial]  # with partial chunks, and with rows that are aligned only to words


def _tma_attentions():
    """More jobs than an H100 has blocks, with keys in piles; a ragged mask's range; and values beyond a key range."""
    kind, (masked, *_) = "attention (TMA)", _masked_attentions()
    ranged = decoders.tensor_scatter([101], 150, 2, 1, count=70, is_causal=1)
    return [
        Case(kind, *_attention(1, 140, 40, 72, 16), tile=TmaAttentionTile(2, 32, holds_queries=True)),
        Case(kind, masked.model, masked.feeds, tile=TmaAttentionTile(3, 96)),
        Case(kind, *ranged, tile=TmaAttentionTile(1, 32)),
    ]


def _portable_attentions():
    """Several steps along the keys, the head and the values, none of them whole."""
    kind, options = "attention (portable)", {"tier": "portable"}
    free = {"k": [1, 2, "keys", 24], "v": [1, 2, "keys", 24], "mask": [1, 1, 1, "keys"]}
    return [
        Case(kind, *_attention(1, 2, 70, 133, 72), options, tile=PortableTile(4, 4, 2)),
        Case(kind, *_attention(1, 1, 9, 37, 20, dtype=np.float64), options),
        Case(kind, *_attention(1, 2, 20, 37, 24, dtype=np.float32, free=free), options | {"dynamic": ["keys"]}),
    ]


def _sorts():
    corners = np.abs(random(1, 600, 2)) * 4
    boxes = np.concatenate([corners, corners + 1], axis=2)
    suppression = _one("NonMaxSuppression", boxes, random(1, 2, 600), [400], np.float32([0.5]))
    return [
        Case("sort_tiles, sort_merge", *_one("TopK", random(2, 2500), [300], outputs="y at")),
        Case("suppress", *suppression),
    ]


def _scans_and_scatters():
    at = np.arange(300).reshape(300, 1) % 7
    return [
        Case("scan", *_one("CumSum", np.abs(random(3, 700)), 1)),
        Case("combine_runs", *_one("ScatterND", random(7, 3), at, random(300, 3), reduction="add")),
        Case("scatter", *_one("ScatterND", codes(np.int8, 8, 3), at, codes(np.int8, 300, 3), reduction="max")),
        Case("ragged", *bags("scanned", "mean")),
        Case("ragged", *bags("padded", "mean", offsets=[0, 3, 90, -200, 200])),
        Case("ragged", *bags("appended", "max", width=5, offsets=[0, 90, 90, 200])),
        Case("reduce (across threads)", *_one("Softmax", random(3, 2050))),
        Case("map (pieces)", *embeddings((16, 48, 24))),
        Case("map", *_one("Transpose", random(3, 35, 20, dtype=HALF), perm=[0, 2, 1])),
    ]


def _group_norm(shape, groups, dtype):
    return group_norm(shape, groups, dtype)[0], {"x": random(*shape, dtype=dtype)}


def _shared_rows():
    """Threads to spare, slots in several rows, and totals of two sizes through the same shared memory."""
    return [
        Case("reduce (shared rows)", *_group_norm((1, 83, 79, 40), 4, HALF)),
        Case("reduce (held rows)", *_group_norm((2, 5, 7, 12), 4, np.float32)),
        Case("reduce (shared rows)", *_one("ArgMax", random(2, 70_001), axis=1)),
    ]


def _cluster_rows():
    return [
        Case("reduce (held by a cluster)", *_group_norm((2, 37, 41, 80), 8, HALF)),
        Case("reduce (held by a cluster)", *_one("ArgMax", random(3, 70_004), axis=1)),
    ]


def _stencils():
    """The last tile of a row is moved back, and the padding is masked."""
    free = {"x": ["n", "h", "w", 8]}
    return [
        Case("stencil", *windowed((2, 9, 13, 24), 24, (7, 7), HALF, group=24, pads=[3] * 4)),
        Case("stencil", *windowed((2, 7, 11, 8), 8, (3, 3), HALF, free, group=2, pads=[1] * 4), {"dynamic": ["x"]}),
    ]


def _direct(tier, kinds, name, condition=bool):
    return Case(kinds, *CHAINS[name][0]().model(), {"tier": tier}, such_that(condition))


def _direct_convolutions():
    """Between them, the ring wraps, and is reused for the warps' sums and for what a window reads."""
    return [
        _direct("mma", "direct", "3x3", lambda x: (x.chunks, x.stages) == (2, 2)),
        _direct("mma", "direct (warps along K), direct (totals)", "global_pool", lambda x: x.warps.along_k > 1),
        _direct("mma", "direct (window), direct (totals)", "squeeze"),
        _direct("turing", "direct (turing), direct (computed input)", "stem_and_pool"),
    ]


def _direct_on_warpgroups():
    return [
        _direct("wgmma", "direct (warpgroups)", "3x3", lambda x: x.warps.are_grouped),
        Case("direct (teams)", *CHAINS["residual"][0]().model(), tile=in_teams(3, 2)),
    ]


def _algebra():
    state = random(1, 1, 8, 20)
    linear_attention = (random(1, 5, 16), random(1, 5, 8) / 3, random(1, 5, 20), state, -abs(random(1, 5, 8)))
    quads = random(1, 5, 64), random(1, 5, 64) / 8, random(1, 5, 24), None, -abs(random(1, 5, 1)), abs(random(1, 5, 1))
    gated = {"outputs": "y state", "opset": 27, "q_num_heads": 2, "kv_num_heads": 1}
    return [
        Case("fourier_pass", *_one("DFT", random(3, 120, 2))),
        Case("determinant", *_one("Det", random(2, 40, 40, scale=0.25))),
        Case("linear_attention", *_one("LinearAttention", *linear_attention, abs(random(1, 5, 1)), **gated)),
        Case("linear_attention_quads", *_one("LinearAttention", *quads, **gated | {"q_num_heads": 1})),
        Case("reinterpret", *_one("BitCast", random(301, dtype=HALF), opset=26, to=5)),
    ]


def _recurrent_layer(op_type, gates, width, **attributes):
    weights = random(1, gates * width, 5, scale=0.3), random(1, gates * width, width, scale=width**-0.5)
    return _one(op_type, random(3, 2, 5), *weights, outputs="y h", hidden_size=width, **attributes)


def _resident_recurrent():
    return [
        Case("recurrent (resident)", *_recurrent_layer("LSTM", 4, 37)),
        Case("recurrent (cluster)", *_recurrent_layer("GRU", 3, 200, direction="reverse")),
        Case("recurrent (exact)", *_recurrent_layer("GRU", 3, 150), {"precision": "fp32"}),
        Case("recurrent (streamed)", *_recurrent_layer("GRU", 3, 750)),
        Case("recurrent (stepwise)", *_recurrent_layer("LSTM", 4, 1100)),
    ]


def _recurrent():
    weights = codes(np.int8, 1, 5, 4 * 70), codes(np.int8, 1, 70, 4 * 70), *[None] * 5
    scales = [np.float32([0.004]), np.int8([0])] * 2
    quantised = _one("DynamicQuantizeLSTM", random(3, 2, 5), *weights, *scales, domain="com.microsoft", hidden_size=70)
    return [
        Case("recurrent", *_recurrent_layer("LSTM", 4, 37), {"tier": "portable"}),
        Case("recurrent", *_recurrent_layer("GRU", 3, 70, direction="reverse"), {"tier": "portable"}),
        Case("recurrent (quantised)", *quantised),
    ]


def _experts():
    """Their sizes fill no tile, and their weights are constants."""
    kinds = "expert_gemv_mma, expert_choice", "expert_gemv_mma, expert_groups", "expert_gemm", "expert_gemv_portable"
    forms = ("int4", HALF, 1), ("int4", HALF, 9), ("int4", HALF, 45), ("dense", np.float32, 9)
    return [
        Case(kind, *model_for([layer_of_experts(*form)])[:2], {"precision": "fp32"})
        for kind, form in zip(kinds, forms, strict=True)
    ]


def _classical():
    """Rows and trees that fill no tile, and three classes' probabilities."""
    draw = np.random.default_rng(0)
    trees = [forests.grow(draw, 5, forests.MODES[:6]) for _ in range(13)]
    forest = forests.listed(
        "TreeEnsembleRegressor", forests.rows(draw, 301), trees, lambda n: [(n % 2, n + 0.5)], n_targets=2
    )
    lists = {"support_vectors": 15, "coefficients": 6, "rho": 3, "prob_a": 3, "prob_b": 3}
    numbers = {name: classical.floats(draw, count) for name, count in lists.items()}
    machine = classical.case(
        "SVMClassifier", random(37, 5), vectors_per_class=[1] * 3, classlabels_ints=[4, 5, 6], **numbers
    )
    return [
        Case(kind, *classical.model_and_feeds([x])) for kind, x in (("forest", forest), ("pairwise_coupling", machine))
    ]


def _copies():
    feeds = {f"x{i}": random(size) for i, size in enumerate((9, 33, 4100, 17, 1000))}
    model = model_of([node("Neg", x, f"y{x}") for x in feeds], feeds, outputs=" ".join(f"y{x}" for x in feeds))
    return [Case("copy (strided), copy (batched)", model, feeds, is_fed_views=True)]


def _decoding():
    """The caches' dead entries are zeros, as in the reference's outputs."""

    def step(kinds, lengths, *sizes, options=None, **attributes):
        model, feeds = decoders.group_query(lengths, *sizes, **attributes)
        for cache, (row, length) in itertools.product(decoders.CACHES.values(), enumerate(lengths)):
            feeds[cache][row, :, length:] = 0
        return Case(kinds, model, feeds, options or {}, donors=decoders.CACHES)

    return [
        step("attention (decode), attention (key range)", [131, 9], 150, local_window_size=70),
        step("attention (decode), attention (merge)", [301], 330, 4, 1, 128, count=2),
        step("attention (wgmma), attention (key range)", [101], 150, 2, 1, count=70, local_window_size=20),
    ]


GROUPS = {
    "wgmma": lambda: _products("wgmma"),
    "wgmma-variants": _wgmma_variants,
    "wgmma-rounds": _wgmma_rounds,
    "wgmma-split": _wgmma_split,
    "wgmma-bytes": _wgmma_bytes,
    "wgmma-multicast": _wgmma_multicast,
    "mma": lambda: [*_products("mma", depth=200, small_depth=24), _integers(48)],
    "splits": lambda: [*_splits("mma"), *_splits("turing"), *_splits("portable")],
    "turing": _turing,
    "few-rows": _few_rows,
    "mma-epilogues": lambda: [*_epilogues("mma"), *_epilogues("turing")],
    "wgmma-epilogues": lambda: _epilogues("wgmma"),
    "mma-encoded": lambda: _encoded("mma"),
    "wgmma-encoded": lambda: _encoded("wgmma"),
    "partial-chunks": _partial_chunks,
    "attention": _attentions,
    "attention-wgmma": _wgmma_attentions,
    "attention-wgmma-tma": _tma_attentions,
    "attention-masked": _masked_attentions,
    "attention-portable": _portable_attentions,
    "portable": lambda: _products("portable"),
    "sorts": _sorts,
    "scans": _scans_and_scatters,
    "shared-rows": _shared_rows,
    "cluster-rows": _cluster_rows,
    "stencils": _stencils,
    "direct": _direct_convolutions,
    "wgmma-direct": _direct_on_warpgroups,
    "algebra": _algebra,
    "recurrent": _recurrent,
    "recurrent-resident": _resident_recurrent,
    "experts": _experts,
    "classical": _classical,
    "copies": _copies,
    "decoding": _decoding,
}
