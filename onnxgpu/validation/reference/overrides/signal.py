"""The short-time Fourier transform."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from onnxgpu.validation.reference.evaluation import Array
from onnxgpu.validation.reference.registry import override


@override("STFT", "onnx.reference refuses a signal of rank 2")
def stft(
    signal: Array, step: Array, window: Array | None = None, frame_length: Array | None = None, *, onesided: int = 1
) -> Array:
    parts = np.atleast_3d(signal).astype(np.float64)
    samples = parts[..., 0] + 1j * parts[..., 1] if parts.shape[2] == 2 else parts[..., 0]
    default_length = samples.shape[1] if window is None else len(window)
    length = default_length if frame_length is None else frame_length.item()
    frames = sliding_window_view(samples, length, axis=1)[:, :: step.item()]
    spectrum = np.fft.fft(frames if window is None else frames * window)
    if onesided:
        spectrum = spectrum[..., : length // 2 + 1]
    return np.stack([spectrum.real, spectrum.imag], axis=-1).astype(signal.dtype)
