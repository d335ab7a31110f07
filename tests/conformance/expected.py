"""The node tests that cannot be passed, with the reasons. A run fails if one of these passes, or any other fails.

test_expected_values.py proves each reason.
"""

import onnx

_RANDOM = "the expected values come from NumPy's own generator"

_IN_EVERY_VERSION = {
    **{f"test_bernoulli{variant}{form}": _RANDOM for variant in ("", "_double", "_seed") for form in ("", "_expanded")},
    **{f"test_training_dropout{variant}": _RANDOM for variant in ("", "_default", "_default_mask", "_mask")},
    **dict.fromkeys(
        ("test_dft_inverse", "test_dft_inverse_opset19"),
        "the expected values hold rounding noise of 1.9e-7 where the exact result is 0, and the tolerance is 1e-7",
    ),
    "test_loop16_seq_none": "onnx's comparison raises on a scalar inside a sequence, even on its own values",
}

_BY_VERSION = {
    "1.23": {
        **dict.fromkeys(
            ("test_resize_downsample_scales_linear_align_corners", "test_resize_downsample_scales_cubic_align_corners"),
            "the expected values align the corners of an output of fractional length",
        ),
        "test_maxunpool_export_with_output_shape": (
            "the expected values place the indices in the default shape, not in output_shape; onnx 1.24 corrects that"
        ),
    },
    "1.24": {
        "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": (
            "the expected values count what ceil_mode adds beyond the padding; onnxruntime and onnx 1.23 do not"
        ),
    },
}

EXPECTED_FAILURES = _IN_EVERY_VERSION | _BY_VERSION.get(".".join(onnx.__version__.split(".")[:2]), {})
