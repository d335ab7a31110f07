"""No instruction may touch a wgmma's registers before its wait. Only the machine code shows whether one does."""

import numpy as np
import pytest

from onnxgpu.devices.toolchain import compilers, wgmma_hazards
from onnxgpu.devices.toolchain.machine_code import EVERY_REGISTER, Instruction, decode, functions
from onnxgpu.devices.toolchain.wgmma_hazards import hazards, is_safe
from onnxgpu.errors import CompilerError
from tests.codegen.test_products import convolution, linear
from tests.planner.test_attention import heads, masked_attention
from tests.support.disassembly import disassembler, listing_of, parse
from tests.support.graphs import check, model_of, node, random
from tests.support.plans import plan_for
from tests.support.tiles import WgmmaAttentionTile, WgmmaTile

needs_disassembler = pytest.mark.skipif(disassembler() is None, reason="it needs the nvdisasm of NVRTC's CUDA")
HALF = np.float16
# Sums that are rounded right after the wait, above which NVRTC 13.0 and 13.5 then move that.
PROVOKING = {
    "narrow": (HALF, 9, [node("Identity", "p", "y")]),
    "transposed": (HALF, 64, [node("Transpose", "p", "y")]),
    "rounded and widened": (np.float32, 64, [node("Cast", "p", "h", to=10), node("Cast", "h", "y", to=1)]),
}
# The shape and types, the registers of the sums and their constraint, and the operands after the flag.
WGMMAS = {
    "HGMMA": ("sync.aligned.m64n24k16.f32.f16.f16", 12, "f", ", 1, 1, 0"),
    "HGMMA to float16": ("sync.aligned.m64n16k16.f16.f16.f16", 4, "r", ", 1, 1, 0"),
    "sparse HGMMA": ("sp.sync.aligned.m64n16k16.f32.tf32.tf32", 8, "f", ", 1, 1"),
    "QGMMA": ("sync.aligned.m64n16k32.f32.e4m3.e5m2", 8, "f", ", 1, 1"),
    "IGMMA": ("sync.aligned.m64n80k32.s32.s8.u8", 40, "r", ""),
    "BGMMA": ("sync.aligned.m64n48k256.s32.b1.b1.and.popc", 24, "r", ""),
}
SUMS = frozenset(range(24, 32))


def provoking_product(name):
    dtype, columns, epilogue = PROVOKING[name]
    feeds, weights = {"a": random(256, 256, dtype=dtype)}, {"b": random(256, columns, dtype=dtype)}
    feeds, weights = (feeds | weights, {}) if name == "narrow" else (feeds, weights)
    return model_of([node("MatMul", "a b", "p"), *epilogue], feeds, weights), feeds


def attention_with_a_mask():
    feeds = heads(2, 4, 64, 128, 64, np.float16) | {"mask": random(2, 1, 1, 128, dtype=np.float16)}
    return masked_attention(feeds), feeds


def wgmma_source(model, feeds):
    (source,) = [x.kernel.source for x in plan_for(model, feeds, "sm_90a").launches if "wgmma" in x.kernel.source]
    return source


def compiled(model, feeds):
    return compilers.Nvrtc("sm_90a").compile(wgmma_source(model, feeds))[0]


def custom_kernel(name):
    """Returns the source of a kernel that includes none of our headers."""
    instruction, count, constraint, rest = WGMMAS[name]
    sums, left = ", ".join(f"%{i}" for i in range(count)), ", ".join(f"%{count + i}" for i in range(4))
    sparsity = f", %{count + 5}, 0" * instruction.startswith("sp")
    kind, results = "float" if constraint == "f" else "int", ", ".join(f'"+{constraint}"(d[{i}])' for i in range(count))
    return f"""extern "C" __global__ void {name.replace(" ", "_")}({kind}* p, int* a, long long b) {{
      {kind} d[{count}];
      p += threadIdx.x, a += 8 * threadIdx.x;
      for (int i = 0; i < {count}; ++i) d[i] = p[128 * i];
      asm volatile("wgmma.fence.sync.aligned;"
        "wgmma.mma_async.{instruction} {{{sums}}}, {{{left}}}, %{count + 4}{sparsity}, 1{rest};"
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;"
        : {results} : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(a[4]) : "memory");
      for (int i = 0; i < {count}; ++i) p[128 * i] = d[i];
    }}"""


def with_wait_replaced(cubin, opcode):
    """Returns the cubin with an instruction of another opcode in the place of its wait."""
    code = functions(cubin)[-1]
    (at,) = [16 * at for at, x in enumerate(decode(code)) if x.leaves_pending == 0]
    return cubin.replace(code, code[:at] + (0x7800 | opcode).to_bytes(16, "little") + code[at + 16 :])


def in_order(*instructions):
    """Each instruction is given by its fields, and leads to the next unless they say otherwise."""
    return [Instruction(**{"successors": (at + 1,)} | x) for at, x in enumerate([*instructions, {"successors": ()}])]


START, READ, WAIT = {"owned": SUMS, "commits": True}, {"touched": frozenset({2, 31})}, {"leaves_pending": 0}
OTHER, RETURN = {"owned": frozenset({40}), "commits": True}, {"successors": (), "returns": True}


@pytest.mark.parametrize(
    ("code", "found"),
    [
        ((START, WAIT, READ), []),
        ((START, READ, WAIT), [1]),
        ((START, {"touched": frozenset({23, 32})}, WAIT), []),
        ((START, {"leaves_pending": 1}, READ), [2]),
        ((START, OTHER, {"leaves_pending": 1}, READ, WAIT), []),
        (({"owned": SUMS}, WAIT, READ), [2]),  # a wait is only for what has been committed
        ((START, *[OTHER] * 9, READ), [10]),
        ((START, {"successors": (2, 3)}, WAIT, READ), [3]),
        ((READ, START, {"successors": (0, 3)}, WAIT), [0]),
        (({"successors": ()}, START, READ), [2]),  # only an indirect branch could come here
        ((START, {"successors": (99,)}), [1]),
        ((START, {"callee": 4}, WAIT, {"successors": ()}, READ, RETURN), [4]),
        ((START, {"callee": 5}, WAIT, READ, {"successors": ()}, RETURN), []),
        ((START, RETURN), [1]),
    ],
)
def test_every_path_from_a_wgmma_to_its_wait_is_followed(code, found):
    assert hazards(in_order(*code)) == found


@pytest.mark.parametrize("opcode", [0x1FF, 0x3C, 0x143, 0x149, 0x14A], ids=["none", "HMMA", "CALL.ABS", "BRX", "JMP"])
def test_an_unknown_instruction_touches_every_register(opcode):
    assert decode((0x7800 | opcode).to_bytes(16, "little"))[0].touched == EVERY_REGISTER


@pytest.mark.parametrize("name", WGMMAS)
def test_a_custom_kernel_is_checked_whatever_its_wgmma(monkeypatch, name):
    nvrtc = compilers.Nvrtc("sm_90a")
    binary = nvrtc.compile(custom_kernel(name))[0]
    monkeypatch.setattr(nvrtc, "_translate", lambda *_: (with_wait_replaced(binary, 0x118), ""))  # NOP
    with pytest.raises(CompilerError, match="too early; choose the mma tier"):
        nvrtc.compile(custom_kernel(name))


def test_a_cubin_that_an_older_check_passed_is_not_found(monkeypatch):
    name = compilers.Nvrtc("sm_90a").entry_name("source")
    monkeypatch.setattr(wgmma_hazards, "REVISION", wgmma_hazards.REVISION + 1)
    assert compilers.Nvrtc("sm_90a").entry_name("source") != name


@needs_disassembler
@pytest.mark.parametrize("name", PROVOKING)
def test_sums_are_rounded_only_after_the_wait(name):
    shown = [x for _, x in parse(listing_of(compiled(*provoking_product(name))))[0]]
    assert any(x.owned for x in shown) and hazards(shown) == []


def first_try(model, feeds):
    return compilers.Nvrtc("sm_90a")._translate(wgmma_source(model, feeds), "CUBIN", compilers.Worker())[0]


def product_with_subroutines():
    feeds = {"a": random(64, 64, dtype=HALF), "b": random(64, 16, dtype=HALF), "z": np.ones((64, 16))}
    return model_of([node("MatMul", "a b", "p"), node("Cast", "p", "d", to=11), node("Div", "d z", "y")], feeds), feeds


SAMPLES = {
    "attention": lambda: first_try(*attention_with_a_mask()),
    "product": lambda: first_try(*linear(300, 256, 136, np.float32)),
    "convolution": lambda: first_try(*convolution((2, 32, 9, 9), 32, (3, 3), HALF)),
    "subroutines": lambda: first_try(*product_with_subroutines()),
    "custom": lambda: compilers.Nvrtc("sm_90a").compile("\n".join(map(custom_kernel, WGMMAS)))[0],
}


@needs_disassembler
@pytest.mark.parametrize("name", SAMPLES)
def test_the_decoder_agrees_with_nvdisasm_on_every_instruction(use_tile, name):
    use_tile(WgmmaAttentionTile(1, 64, 3, True))
    binary = SAMPLES[name]()
    for code, shown in zip(functions(binary), parse(listing_of(binary)), strict=True):
        ours = decode(code)
        assert [text for x, (text, theirs) in zip(ours, shown, strict=False) if x != theirs] == []
        assert any(x.owned for x in ours) and not any(x.touched or x.owned for x in ours[len(shown) :])  # padding
    assert is_safe(binary)  # or the kernel would get the slower form


@pytest.mark.gpu
@pytest.mark.parametrize("name", PROVOKING)
@pytest.mark.parametrize("tile", [WgmmaTile(2, 2, 64, True), WgmmaTile(1, 1, 64, blocks_per_sm=2)], ids=str)
def test_such_products_are_right(device, use_tile, name, tile):
    use_tile(tile)
    check(*provoking_product(name), device, 6e-3, precision="tf32")
