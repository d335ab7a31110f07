"""Writing the file, and refusing one that is damaged."""

import contextlib
import errno
import hashlib
import io
import json
import mmap
import pickle
import random as randomness
import tarfile
import warnings

import numpy as np
import onnx
import pytest

import onnxgpu
from onnxgpu.bundle import archive
from onnxgpu.bundle.plans import BundledPlans
from onnxgpu.loader import load
from onnxgpu.planner.lowering.feed import Feed
from tests.bundle.support import SCALING, X, bundle_of, check_served, members_of, saved
from tests.executor.test_segments import SELECTING, with_positives
from tests.support.graphs import model_of, node, random


def with_external_data(folder):
    proto = onnx.ModelProto.FromString(SCALING.SerializeToString())
    onnx.save(proto, folder / "source.onnx", save_as_external_data=True, location="weights.bin")
    return folder / "source.onnx"


def test_external_data_goes_in(path, tmp_path, device):
    saved(path, with_external_data(tmp_path), device, X)
    (tmp_path / "weights.bin").unlink()
    check_served(path, SCALING, device, X)


def test_large_weights_are_mapped(path, device):
    proto = model_of([node("ReduceSum", "w", "s"), node("Add", "x s", "y")], X, {"w": np.ones(1 << 14, np.float32)})
    saved(path, proto, device, X)
    weight = load(path).graph.constants["w"]
    while isinstance(weight, np.ndarray):
        assert weight.ctypes.data % 64 == 0
        weight = weight.base
    assert isinstance(weight.obj, mmap.mmap)


def test_tar_and_onnx_recover_the_model(bundle, tmp_path):
    with tarfile.open(bundle) as file:
        file.extractall(tmp_path / "out", filter="data")
    (weight,) = onnx.load(tmp_path / "out/model.onnx").graph.initializer
    assert weight.raw_data == SCALING.graph.initializer[0].raw_data
    assert onnx.load(tmp_path / "out/model.onnx").graph.node == SCALING.graph.node


@pytest.mark.parametrize("nbytes", [(4 << 20) - 2048, 9 << 20])
def test_the_checksum_is_as_documented(nbytes):
    data = bundle_of({archive.MANIFEST: b'{"format": 1}', archive.MODEL: np.random.default_rng(0).bytes(nbytes)})
    body = data[:-1536]
    chunks = [hashlib.sha256(body[at : at + (4 << 20)]).digest() for at in range(0, len(body), 4 << 20)]
    with tarfile.open(fileobj=io.BytesIO(data)) as file:
        assert file.extractfile("checksum").read().decode() == hashlib.sha256(b"".join(chunks)).hexdigest()
    assert len(archive.Archive(data, "it").model) == nbytes


@pytest.mark.parametrize("size", [0, (8 << 30) - 1, 8 << 30, 1 << 40])
def test_a_member_may_have_any_size(size):
    assert archive._size(archive._header(archive.WEIGHTS, size)) == size


def test_equal_requests_give_equal_files(tmp_path):
    one, other = (saved(tmp_path / name, SCALING, "host", X, arch="sm_75").read_bytes() for name in "ab")
    assert one == other


@pytest.mark.parametrize("name", ["source.onnx", "weights.bin", "link"])
def test_it_is_never_written_over_its_input(name, tmp_path, device):
    source = with_external_data(tmp_path)
    (tmp_path / "link").symlink_to("weights.bin")
    before = (tmp_path / name).read_bytes()
    with pytest.raises(onnxgpu.UsageError, match="would be overwritten"):
        saved(tmp_path / name, source, device, X)
    assert (tmp_path / name).read_bytes() == before


def test_a_failed_write_leaves_what_was_there(bundle, tmp_path, device, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = bundle.read_bytes()
    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(onnxgpu.UsageError, match="No space left"):
        saved(bundle, SCALING, device, X, precision="tf32")
    assert (bundle.read_bytes(), list(tmp_path.iterdir())) == (before, [bundle])


def test_a_model_that_has_changed_is_refused_and_one_that_has_gone_is_saved(path, tmp_path, device):
    source = tmp_path / "source.onnx"
    onnx.save(SCALING, source)
    session = onnxgpu.Session(source, device=device)
    onnx.save(model_of([node("Neg", "x", "y")], X), source)
    with pytest.raises(onnxgpu.ModelError, match="has changed"):
        session.save(path, X)
    assert not path.exists()
    source.unlink()
    pickle.loads(pickle.dumps(session)).save(path, X)
    check_served(path, SCALING, device, X)


def test_fixed_sizes_need_no_sample(path, device):
    proto = model_of([node("Neg", "x", "y")], X)
    check_served(saved(path, proto, device), proto, device, X)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({}, "free sizes, and nothing has run"),
        ({"samples": [3]}, "given as a dict"),
        ({"samples": [X] * 49}, "up to 48 samples"),
        ({"samples": {"x": random(2, 3)}}, "shape"),
        ({"samples": X, "arch": "sm_91"}, "unknown architecture"),
        ({"samples": X, "multiprocessors": 0}, "multiprocessors"),
        ({"samples": X, "cover": {"m": (1, 2)}}, "free dimension"),
        ({"samples": X, "cover": {"n": (5, 2)}}, "least and the greatest"),
        ({"samples": X, "cover": {"n": 5}}, "least and the greatest"),
        ({"samples": X, "cover": "n"}, "cover is a dict"),
    ],
)
def test_bad_requests(arguments, message, path, device):
    with pytest.raises(onnxgpu.Error, match=message):
        onnxgpu.Session(SCALING, device=device).save(path, **arguments)
    assert not path.exists()


def test_what_another_target_cannot_have(path, device):
    session = onnxgpu.Session(SELECTING, device=device)
    other = "sm_86" if session.device.target.arch == "sm_75" else "sm_75"
    with pytest.raises(onnxgpu.UsageError, match=f"needs a GPU of the architecture {other}"):
        saved(path, SCALING, device, X, arch=other, tune=True)
    session.run(None, {"x": with_positives(7)})
    with pytest.raises(onnxgpu.UsageError, match="needs samples"):
        session.save(path, arch=other)


def damaged(data, draw):
    at, span = draw.randrange(len(data)), draw.choice([1, 2, 8, 512, 1024])
    return draw.choice(
        [
            data[:at],
            data[: at - at % 512],
            data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :],
            data[:at] + draw.randbytes(span) + data[at + span :],
            data[:at] + data[at + span :],
            data[:at] + bytes(span) + data[at:],
            data + bytes(span),
        ]
    )


def test_any_damage_is_refused(bundle):
    data, draw = bundle.read_bytes(), randomness.Random(0)
    flips = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (*range(24), *range(-1540, -1, 37))]
    for copy in (*flips, *(damaged(data, draw) for _ in range(500))):
        if copy != data:
            with pytest.raises(onnxgpu.ModelError):
                load(copy)


_STRANGE = (None, True, -1, 0, 1, 7, 2**70, 1e308, "", "expr", "sum", "array", "Segment", [], {}, ["part", 0], [[]])


def with_a_strange_value(text, draw):
    def places(value):
        for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            yield from ((value, key), *places(value[key]))

    document = json.loads(text)
    holder, key = draw.choice(list(places(document)))
    if draw.random() < 0.2:
        del holder[key]
    else:
        holder[key] = draw.choice(_STRANGE)
    return json.dumps(document).encode()


def resealed(data):
    body = data[: max(0, len(data) - len(data) % 512 - 1536)]
    return body + archive._tail(archive._chunk_digests(memoryview(body)))


def test_the_reader_survives_damage_under_a_good_checksum(path):
    feeds = {"x": with_positives(7)}
    saved(path, SELECTING, "host", feeds)
    members, draw, refused = members_of(path), randomness.Random(1), 0
    members = {
        name: x if name.endswith((".json", ".onnx")) else x[:100] for name, x in members.items()
    }  # none is loaded here
    texts, whole = [name for name in members if name.endswith(".json")], bundle_of(members)
    for trial in range(600):
        name = draw.choice(texts)
        copy = [
            lambda name=name: bundle_of(members | {name: with_a_strange_value(members[name], draw)}),
            lambda name=name: bundle_of(members | {name: damaged(members[name], draw)}),
            lambda: resealed(damaged(whole, draw)),
        ][trial % 3]()
        refused += 1
        with (
            contextlib.suppress(onnxgpu.ModelError, onnxgpu.UnsupportedError),
            warnings.catch_warnings(action="ignore"),
        ):
            with onnxgpu.Session(copy, device="host") as session:
                if isinstance(shelf := session._engine.planner.shelf, BundledPlans):
                    session._engine.planner.recall({"x": Feed.describe(feeds["x"])}, False)
                    list(shelf)
            refused -= 1
    assert 300 < refused < 600
