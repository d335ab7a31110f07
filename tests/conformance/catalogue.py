"""The node tests. Building them takes ten seconds, so they are kept on disk for each version of onnx."""

import os
import pickle
import warnings
from dataclasses import dataclass

import ml_dtypes
import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

from onnxgpu import backend
from onnxgpu.cache import cache_folder

TRAINING_DOMAIN = "ai.onnx.preview.training"


@dataclass(frozen=True)
class Case:
    name: str
    operators: frozenset[str]  # of the model, or for an expanded function, the function
    is_training: bool
    pickled: bytes  # onnx's TestCase

    def check(self, device):
        """Raises unless onnx's runner accepts every output."""
        case = pickle.loads(self.pickled)
        prepared = backend.prepare(case.model, device)
        with prepared.session:
            for inputs, expected in case.data_sets:
                outputs = prepared.run([as_array(x) for x in inputs])
                Runner.assert_similar_outputs([as_array(x) for x in expected], outputs, case.rtol, case.atol)


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value


def _build():
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        built = {case.name: case for case in load_model_tests(kind="node")}
    for name, case in sorted(built.items()):
        nodes = built.get(name.partition("_expanded")[0], case).model.graph.node
        is_training = any(node.domain == TRAINING_DOMAIN for node in nodes)
        yield Case(name, frozenset(node.op_type for node in nodes), is_training, pickle.dumps(case))


def all_cases():
    makers = "-".join(f"{library.__name__}-{library.__version__}" for library in (onnx, np, ml_dtypes))
    path = cache_folder() / f"node-tests-{makers}.pickle"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}")
        partial.write_bytes(pickle.dumps(list(_build())))
        partial.replace(path)
    return pickle.loads(path.read_bytes())
