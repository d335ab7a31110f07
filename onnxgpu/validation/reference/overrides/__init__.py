"""NumPy replacements for operators that onnx.reference gets wrong, lacks or runs slowly. One module a family."""

from onnxgpu.validation.reference.overrides import (  # noqa: F401  (importing registers them)
    attention,
    containers,
    convolution,
    elementwise,
    grid_sample,
    indexing,
    matrices,
    normalization,
    pooling,
    quantization,
    recurrent,
    reductions,
    regions,
    resize,
    shapes,
    signal,
    softmax,
)
