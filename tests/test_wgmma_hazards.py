"""No instruction may touch a wgmma's registers before its wait. Only the machine code shows whether one does."""

import numpy as np
import pytest

from onnxgpu import Session
from onnxgpu.codegen import attention, attention_tiles, wgmma_tiles
from onnxgpu.codegen.wgmma_tiles import Tile
from onnxgpu.runtime.compilers import Nvrtc
from tests.graphs import assert_same, model_of, node, random
from tests.plans import plan_for
from tests.test_attention import heads, masked_attention
from tests.wgmma_hazards import disassemble, disassembler, hazards

needs_disassembler = pytest.mark.skipif(disassembler() is None, reason="it needs nvidia-cuda-nvdisasm")
TILES = [Tile(2, 2, 64, True), Tile(1, 1, 64, resident=2)]
LOOP = """
.L_x_0:
/*00*/ HGMMA.64x16x16.F32 R24, gdesc[UR8], R24, gsb0 ;
/*10*/ WARPGROUP.DEPBAR.LE gsb0, 0x1 ;
/*20*/ @P0 BRA `(.L_x_0) ;
/*30*/ {} ;
/*40*/ {} ;
/*50*/ EXIT ;
"""


def narrow_product():
    """Its first sums are rounded to float16 one by one, with nothing between them and the wait."""
    feeds = {"a": random(256, 256, dtype=np.float16), "b": random(256, 9, dtype=np.float16)}
    return model_of([node("MatMul", "a b", "y")], feeds), feeds


def hazards_in(model, feeds):
    (source,) = [x.kernel.source for x in plan_for(model, feeds, "sm_90a").launches if "wgmma" in x.kernel.source]
    listing = disassemble(Nvrtc("sm_90a").compile(source)[0])
    assert "HGMMA" in listing
    return hazards(listing)


def test_a_read_above_the_last_wait_is_found():
    read, wait = "F2FP.F16.F32.PACK_AB R2, R31, R30", "WARPGROUP.DEPBAR.LE gsb0, 0x0"
    assert hazards(LOOP.format(read, wait)) == [read]
    assert hazards(LOOP.format(wait, read)) == hazards(LOOP.format("MOV R2, R32", wait)) == []


@needs_disassembler
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_sums_are_rounded_only_after_the_wait(monkeypatch, tile):
    monkeypatch.setattr(wgmma_tiles, "ranked", lambda *_: [tile])
    assert hazards_in(*narrow_product()) == []


@needs_disassembler
def test_attention_reads_its_scores_only_after_the_wait(monkeypatch):
    monkeypatch.setattr(attention._Emitter, "tiles", lambda _: [attention_tiles.GroupTile(1, 64, 3, True)])
    feeds = heads(2, 4, 64, 128, 64, np.float16) | {"mask": random(2, 1, 1, 128, dtype=np.float16)}
    assert hazards_in(masked_attention(feeds), feeds) == []


@pytest.mark.gpu
@pytest.mark.parametrize("tile", TILES, ids=str)
def test_the_narrow_product_is_right(monkeypatch, tile):
    monkeypatch.setattr(wgmma_tiles, "ranked", lambda *_: [tile])
    model, feeds = narrow_product()
    with Session(model, device="cuda") as session:
        (y,) = session.run(None, feeds)
    assert_same(y, (feeds["a"].astype(np.float64) @ feeds["b"].astype(np.float64)).astype(np.float16), 2e-3)
