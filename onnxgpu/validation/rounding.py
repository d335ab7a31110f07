"""Runs the reference with random errors as large as a device's rounding, to learn how much a model amplifies them."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np
import onnx

from onnxgpu.validation import kinds
from onnxgpu.validation.comparison import Array
from onnxgpu.validation.reference.evaluation import Value
from onnxgpu.validation.reference.operators import run_operator
from onnxgpu.validation.reference.precision import Unrounded

# Significant bits. TF32 has as many as float16.
_HALF_BITS = {np.dtype(np.float16): 11, np.dtype(ml_dtypes.bfloat16): 8}
_REDUCED_BITS = 11
_FUNCTION_BITS = 22  # of float32's 24: a maths library is a few units off in the last place
_SUM_BITS = 19  # the error of adding a few thousand float32 terms in any order
_CACHED_ELEMENTS = 1 << 16  # so many stay in the processor's cache from one pass to the next


class Rounding:
    """An `OperatorRunner` that disturbs the operands of sums and products, and every result that is rounded."""

    def __init__(self, precision: str, seed: int) -> None:
        self._product_bits = _SUM_BITS if precision == "fp32" else _REDUCED_BITS
        self._result_bits = _REDUCED_BITS if precision == "fp16" else _FUNCTION_BITS
        self._random = np.random.default_rng(seed)

    def __call__(
        self, node: onnx.NodeProto, domain: str, opsets: Mapping[str, int], inputs: Sequence[Value]
    ) -> list[Value]:
        if node.op_type in kinds.PRODUCTS | kinds.SUMS:
            bits = self._product_bits if node.op_type in kinds.PRODUCTS else _SUM_BITS
            inputs = [self._disturbed(value, bits, spares_exact=False) for value in inputs]
        results = run_operator(node, domain, opsets, inputs)
        if node.op_type in kinds.EXACT:
            return results
        return [self._disturbed(value, self._result_bits, spares_exact=True) for value in results]

    def _disturbed(self, value: Value, float32_bits: int, spares_exact: bool) -> Value:
        if isinstance(value, np.ndarray) and value.dtype in _HALF_BITS and not spares_exact:
            value = Unrounded(value.astype(np.float32), value.dtype)
        if isinstance(value, Unrounded):
            return Unrounded(self._with_noise(value.array, _HALF_BITS[value.dtype], spares_exact), value.dtype)
        if isinstance(value, np.ndarray) and value.dtype == np.float32:
            return self._with_noise(value, float32_bits, spares_exact)
        return value

    def _with_noise(self, array: Array, bits: int, spares_exact: bool) -> Array:
        flat, result = array.reshape(-1), np.empty(array.size, np.float32)
        for start in range(0, array.size, _CACHED_ELEMENTS):
            clean, noisy = (x[start : start + _CACHED_ELEMENTS] for x in (flat, result))
            self._random.random(dtype=np.float32, out=noisy)
            noisy -= 0.5
            noisy *= 2.0 ** (1 - bits)
            noisy *= clean
            noisy += clean
            keeps = ~np.isfinite(noisy)
            if spares_exact:  # a result with bits to spare was not rounded, and may be a size or a scale
                keeps |= clean.view(np.uint32) & ((1 << max(8, 24 - bits)) - 1) == 0
            np.copyto(noisy, clean, where=keeps)
        return result.reshape(array.shape)
