"""Direct convolutions, which keep a tile of their input in shared memory for all taps (kernels/direct/).

Such a kernel may also compute its input from the map before it, and run a pool, a depthwise convolution or each
channel's total on its result.
"""
