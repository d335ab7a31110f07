"""Turns a fused group into kernel source and a launch. There is one module for each family of kernels."""
