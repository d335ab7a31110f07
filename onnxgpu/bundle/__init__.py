"""Bundles: a model with its plans and kernels in one file (docs/bundles.md). The loader imports this package."""
