"""The node tests of the installed onnx package, run through `onnxgpu.backend`."""
