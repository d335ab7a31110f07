import contextlib
import io
import json
import tarfile

import pytest

import onnxgpu
from onnxgpu.bundle import archive
from onnxgpu.devices.toolchain.compilers import HostCompiler, Nvrtc, NvrtcForDriver
from onnxgpu.validation.reference import evaluate
from tests.support.graphs import model_of, node, random
from tests.support.subgraphs import assert_same_value

# Its weight is large enough to be moved out of the ONNX member.
SCALING = model_of(
    [node("Mul", "x w", "scaled"), node("Tanh", "scaled", "y")],
    {"x": random(1, 300)},
    {"w": random(300)},
    free={"x": ["n", 300]},
)
X = {"x": random(2, 300)}


def saved(path, proto, device, *samples, cover=None, arch=None, multiprocessors=None, **options):
    with onnxgpu.Session(proto, device=device, **{"precision": "fp32", **options}) as session:
        session.save(path, samples, cover=cover, arch=arch, multiprocessors=multiprocessors)
    return path


@contextlib.contextmanager
def no_compiler():
    """As if neither NVRTC nor a C++ compiler were installed, which also puts the cache out of reach."""

    def missing(_):
        raise onnxgpu.CompilerError("NVRTC cannot be loaded")

    with pytest.MonkeyPatch.context() as patch:
        for kind in Nvrtc, NvrtcForDriver:
            patch.setattr(kind, "_api", property(missing))
        patch.setattr(HostCompiler, "command", property(missing))
        yield


def check(session, proto, feeds):
    wanted = list(evaluate(proto, feeds).outputs.values())
    assert_same_value(session.run(None, feeds), wanted)
    assert_same_value(session.bind(feeds).read(), wanted)


def check_served(bundle, proto, device, *runs, **options):
    """The bundle alone gives the right answers, through `run` and `bind`."""
    with no_compiler(), onnxgpu.Session(bundle, device=device, **options) as session:
        for feeds in runs:
            check(session, proto, feeds)
        assert (session.statistics.plans, session.statistics.compiled_kernels, session.bundle.notice) == (0, 0, None)


def members_of(path):
    with tarfile.open(path) as file:
        return {x.name: file.extractfile(x).read() for x in file if x.name != archive.CHECKSUM}


def bundle_of(members):
    file = io.BytesIO()
    archive.write(file, {name: [contents] for name, contents in members.items()})
    return file.getvalue()


def with_manifest(path, change):
    members = members_of(path)
    manifest = json.loads(members[archive.MANIFEST])
    change(manifest)
    return bundle_of(members | {archive.MANIFEST: json.dumps(manifest).encode()})
