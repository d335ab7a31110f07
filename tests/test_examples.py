import subprocess
import sys
from pathlib import Path

import numpy as np
from onnx.reference import ReferenceEvaluator

from models import decoder, tiny_decoder
from models.layers import HEADS, WIDTH

ROOT = Path(__file__).parents[1]


def uncached_logits(tokens):
    """From the reference, which reads all the tokens at once."""
    empty = np.zeros((1, HEADS, 0, WIDTH // HEADS), np.float32)
    feeds = {"input_ids": np.array([tokens]), "past_key_values.0.key": empty, "past_key_values.0.value": empty}
    return ReferenceEvaluator(tiny_decoder.build()).run(["logits"], feeds)[0][0]


def test_generate_picks_the_likeliest_tokens(tmp_path, device, monkeypatch):
    path, prompt = tmp_path / "decoder.onnx", [5, 17, 42]
    path.write_bytes(tiny_decoder.build().SerializeToString())
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    command = [
        sys.executable,
        ROOT / "examples/generate.py",
        path,
        *map(str, prompt),
        "--tokens=12",
        "--device",
        device,
    ]
    tokens = list(map(int, subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()))
    logits = uncached_logits(prompt + tokens[:-1])[len(prompt) - 1 :]
    assert len(tokens) == 12 and len(set(tokens)) > 1
    np.testing.assert_allclose(logits[range(12), tokens], logits.max(axis=1), atol=1e-2)  # TF32 may turn a near tie


def test_a_long_generation_is_right_and_replays_a_handful_of_graphs(tmp_path, device):
    path = tmp_path / "decoder.onnx"
    path.write_bytes(tiny_decoder.build().SerializeToString())
    first, fresh, again = decoder.sample_then_repeat(path, 200, device=device, precision="fp32").values()
    for generation in (first, fresh, again):
        np.testing.assert_allclose(generation.logits, uncached_logits(first.tokens), atol=1e-4)
    assert fresh.totals.captures <= 8
    assert again.totals.compiled_kernels == 0
