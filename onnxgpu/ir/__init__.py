"""Element types, scalar expressions, sizes and the tensor primitives that every operator is built from."""
