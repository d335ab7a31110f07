"""The wgmma back end: Hopper's warpgroup instructions, for sm_90a alone."""

from onnxgpu.codegen.backends.interface import Backend, WarpgroupInstructions
from onnxgpu.codegen.backends.wgmma import instruction, tma
from onnxgpu.codegen.backends.wgmma.attention import WgmmaAttention
from onnxgpu.codegen.backends.wgmma.encoded_gemm import WgmmaEncodedGemm
from onnxgpu.codegen.backends.wgmma.gemm import WgmmaGemm
from onnxgpu.codegen.writer import Block
from onnxgpu.ir.dtypes import DType
from onnxgpu.ir.tensor import Conv, MatMul
from onnxgpu.plan.options import HOPPER_ON_HOST, Target


class FromRegisters(WarpgroupInstructions):
    struct, header = "WarpgroupMultiplier", "wgmma_multiplier.cuh"

    def write(self, tile: Block, a: DType, b: DType, columns: int) -> None:
        instruction.write_instruction(
            tile, "multiply", a, columns, b_is_n_major=False, a_is_in_registers=True, b_element=b
        )


class Wgmma(Backend):
    rank = 90
    fewest_wide_scores = 1 << 25
    tensor_core_elements = tuple(instruction.TYPES)
    most_lanes = 16
    is_emulated_on_host, emulated_target = True, HOPPER_ON_HOST
    warpgroup_instructions = FromRegisters()
    gemm, attention = WgmmaGemm, WgmmaAttention
    encoded_gemm = WgmmaEncodedGemm

    def runs_on(self, target: Target) -> bool:
        return target.arch == "sm_90a"

    def obstacle(self, primitive: MatMul | Conv, element: DType) -> str | None:
        return tma.obstacle(primitive, element)

    def takes_n_major_b(self, element: DType) -> bool:
        return element.itemsize == 2  # wgmma transposes no other type


BACKEND = Wgmma
