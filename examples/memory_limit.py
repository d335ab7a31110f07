"""Finds the largest batch that a model can run within a memory limit.

python examples/memory_limit.py MODEL.onnx BYTES [DEVICE]
"""

import sys

import numpy as np

import onnxgpu


def main(path: str, limit: str, device: str = "auto") -> None:
    with onnxgpu.Session(path, device=device, memory_limit=int(limit), arena_growth="exact") as session:
        (given,) = session.get_inputs()
        for batch in (2**power for power in range(16)):
            try:
                session.run(None, {given.name: np.zeros((batch, *(given.shape or [])[1:]), np.float32)})
            except onnxgpu.OutOfMemoryError as refusal:  # nothing has run, and the session can go on
                print(f"batch {batch}: {refusal}")
                break
            print(f"batch {batch}: {session.device_bytes:,} bytes")
    print(f"closed: {session.device_bytes:,} bytes")


if __name__ == "__main__":
    main(*sys.argv[1:])
