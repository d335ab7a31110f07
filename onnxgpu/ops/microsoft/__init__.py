"""The `com.microsoft` operators that ONNX Runtime's optimiser and quantiser leave in a model."""
