"""Det."""

from __future__ import annotations

from onnxgpu.codegen.custom import CustomCall, custom
from onnxgpu.errors import ModelError
from onnxgpu.ir import build, views
from onnxgpu.ir.dtypes import FLOAT64
from onnxgpu.ir.sizes import current, product
from onnxgpu.ir.tensor import Tensor
from onnxgpu.ops.registry import op
from onnxgpu.plan.data import Launch

WARP = 32


@op("Det")
def det(x: Tensor) -> Tensor:
    if not x.dtype.is_float or x.rank < 2 or x.shape[-1] != x.shape[-2]:
        raise ModelError(f"its input must hold square matrices of floats, not {x.dtype} {list(x.shape)}")
    batch, order = x.shape[:-2], x.shape[-1]
    if x.is_empty:
        return build.full(batch, 1, x.dtype)
    count = product(batch)

    def emit(call: CustomCall) -> list[Launch]:
        launch = call.launch(
            "determinant.cuh",
            count,
            WARP if current(order) <= WARP else 16 * WARP,
            reads={"matrices": call.inputs[0]},
            writes={"work": call.scratch(FLOAT64, x.size), "determinants": call.outputs[0]},
            sizes={"count": count, "order": order},
            synchronises=True,
        )
        return [launch]

    return views.cast(custom([x], [(batch, FLOAT64)], emit)[0], x.dtype)
