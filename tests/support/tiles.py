"""Makes the back ends take other tiles than they would choose."""

import contextlib
import dataclasses
import random
from collections.abc import Callable
from unittest import mock

from onnxgpu.codegen import backends
from onnxgpu.codegen.backends.mma import attention as mma_attention
from onnxgpu.codegen.backends.mma import few_rows, gemm_tiles
from onnxgpu.codegen.backends.mma import gemm as mma_gemm
from onnxgpu.codegen.backends.portable import gemm as portable_gemm
from onnxgpu.codegen.backends.wgmma import attention as wgmma_attention
from onnxgpu.codegen.backends.wgmma import encoded_gemm, tma_attention
from onnxgpu.codegen.backends.wgmma import gemm as wgmma_gemm
from onnxgpu.codegen.direct.kernel import DirectConv
from onnxgpu.ops.recurrent import resident_tiles as recurrent_tiles
from onnxgpu.planner.matching import fold_costs
from onnxgpu.planner.schedule import direct

WgmmaTile, MmaAttentionTile, WgmmaAttentionTile = wgmma_gemm.Tile, mma_attention.Tile, wgmma_attention.Tile
WGMMA_TILES, MMA_TILES, ATTENTION_TILES = (
    wgmma_gemm.TILES,
    gemm_tiles.TILES,
    mma_attention.TILES + wgmma_attention.TILES,
)
MmaTile, TmaAttentionTile, TMA_ATTENTION_TILES = gemm_tiles.Tile, tma_attention.Tile, tma_attention.TILES
FewRowsTile, EncodedTile, ENCODED_TILES = few_rows.Tile, encoded_gemm.Tile, encoded_gemm.TILES
# Each kind of tile's generator, and then those that would otherwise come before it.
_GENERATORS = {
    WgmmaTile: [wgmma_gemm.WgmmaGemm],
    FewRowsTile: [few_rows.FewRowsGemm],
    EncodedTile: [encoded_gemm.WgmmaEncodedGemm],
    MmaTile: [mma_gemm.MmaGemm],
    WgmmaAttentionTile: [wgmma_attention.WgmmaAttention],
    TmaAttentionTile: [wgmma_attention.WgmmaAttention],
    MmaAttentionTile: [mma_attention.MmaAttention, wgmma_attention.WgmmaAttention],
}


def is_for_wgmma(tile):
    return isinstance(tile, WgmmaTile | EncodedTile | WgmmaAttentionTile | TmaAttentionTile)


@dataclasses.dataclass(frozen=True)
class DirectTile:
    """Stands for the tile that `choose` picks of a direct convolution's own, since those depend on its sizes."""

    choose: Callable = lambda tiles: tiles[0]


def implicit_gemms():
    """Gives no convolution to the direct kernel."""
    return mock.patch.multiple(direct, MOST_SHARE=0, MOST_TUNED_SHARE=0)


@contextlib.contextmanager
def direct_convolutions(choose):
    """Gives the direct kernel all that it can take, which it cannot once K is split."""
    tiles = DirectConv.tiles
    with (
        mock.patch.object(direct, "MOST_SHARE", 1000),
        mock.patch.object(backends, "splits", return_value=1),
        mock.patch.object(DirectConv, "tiles", lambda generator: [choose(tiles(generator))]),
    ):
        yield


@contextlib.contextmanager
def with_tile(tile, generator=None):
    """Every kernel of the tile's kind takes it, whether or not it suits."""
    if isinstance(tile, DirectTile):
        with direct_convolutions(tile.choose):
            yield
        return
    own, *earlier = [generator] if generator else _GENERATORS[type(tile)]
    with implicit_gemms(), contextlib.ExitStack() as stack:
        for each in own, *earlier:
            stack.enter_context(mock.patch.object(each, "tiles", return_value=[tile] * (each is own)))
        yield


@contextlib.contextmanager
def recurrent_tile(resident_clusters=None, **fields):
    """Every recurrent layer on tensor cores takes its likeliest tile, with these fields changed."""
    ranked = recurrent_tiles.tiles_for

    def changed(work):
        likeliest = next(x for x in ranked(work) if not x.is_stepwise)
        return [dataclasses.replace(likeliest, **fields)]

    with contextlib.ExitStack() as stack:
        if resident_clusters:
            stack.enter_context(mock.patch.object(recurrent_tiles.Tile, "resident_clusters", resident_clusters))
        stack.enter_context(mock.patch.object(recurrent_tiles, "tiles_for", changed))
        yield


@contextlib.contextmanager
def shuffled_tiles(seed):
    """Every kernel takes any tile that suits it, or one of the next back end's, wherever tuning may."""

    def shuffled(ranked):
        def tiles(generator):
            found, draw = ranked(generator), random.Random(seed)
            return [] if generator.tuned_fallbacks and draw.random() < 0.3 else draw.sample(found, len(found))

        return tiles

    def any_recurrent_tile(work, ranked=recurrent_tiles.tiles_for):
        found = ranked(work)
        return random.Random(seed).sample(found, len(found))

    kinds = "gemm", "attention", "encoded_gemm", "few_rows"
    generators = {getattr(backends.named(tier), kind, None) for tier in backends.tiers() for kind in kinds} - {None}
    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(recurrent_tiles, "tiles_for", any_recurrent_tile))
        for each in (x for x in generators if "tiles" in vars(x)):
            stack.enter_context(mock.patch.object(each, "tiles", shuffled(each.tiles)))
        yield


@contextlib.contextmanager
def eager_splits():
    """Splits K wherever that is possible, as small products would not otherwise."""
    with (
        mock.patch.object(mma_gemm, "_FEWEST_STEPS_OF_A_SPLIT", 1),
        mock.patch.object(mma_gemm, "cycles_of_splitting", lambda work, count: -count),
        mock.patch.multiple(portable_gemm, _SHORTEST_SPLIT_K=0, _FEWEST_K_OF_A_SPLIT=16),
    ):
        yield


def eager_folds():
    """Folds every norm that can be, as small ones would not be otherwise."""
    return mock.patch.object(fold_costs, "saves_time", lambda *_: True)
