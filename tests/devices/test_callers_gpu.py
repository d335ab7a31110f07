"""A session in a context, on a stream and inside a capture that the caller made."""

import ctypes
import gc
from types import SimpleNamespace

import cuda.bindings
import numpy as np
import pytest
from cuda.bindings import driver as bindings
from cuda.bindings import runtime

import onnxgpu
from onnxgpu.devices.cuda import driver, handles
from onnxgpu.devices.cuda.driver import check
from tests.support.graphs import check_session, model_of, node, random
from tests.support.subgraphs import model

X, W = random(256, 256), np.eye(256, dtype=np.float32)[::-1].copy()  # the product is exact, and reverses each row
MODEL = model_of([node("MatMul", "x w", "p"), node("Relu", "p", "r"), node("Transpose", "r", "y")], {"x": X}, {"w": W})
FREE = model_of([node("MatMul", "x w", "p"), node("Relu", "p", "y")], {"x": X}, {"w": W}, free={"x": ["rows", 256]})
HANDLE = 0x7F00_0000_1000


def expected_of(x):
    return x.flip(1).relu().T


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize(
    "given",
    [
        HANDLE,
        np.uint64(HANDLE),
        ctypes.c_void_p(HANDLE),
        bindings.CUstream(HANDLE),
        runtime.cudaStream_t(HANDLE),
        SimpleNamespace(cuda_stream=HANDLE),  # PyTorch
        SimpleNamespace(ptr=HANDLE),  # CuPy
        SimpleNamespace(handle=ctypes.c_void_p(HANDLE)),  # Numba
        SimpleNamespace(__cuda_stream__=lambda: (0, HANDLE)),
    ],
    ids=lambda given: type(given).__name__,
)
def test_every_librarys_stream_is_understood(given):
    assert handles.stream_handle(given) == HANDLE


def test_contexts_and_the_default_stream_are_understood():
    assert handles.stream_handle(0) == handles.stream_handle(SimpleNamespace(ptr=0)) == handles.LEGACY_STREAM
    for given in (HANDLE, bindings.CUcontext(HANDLE), SimpleNamespace(handle=bindings.CUcontext(HANDLE))):
        assert handles.context_handle(given) == HANDLE


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stream": "default"}, "must be a CUstream"),
        ({"stream": -1}, "must be a CUstream"),
        ({"stream": bindings.CUcontext(HANDLE)}, "must be a CUstream"),
        ({"context": True}, "must be a CUcontext"),
        ({"context": 0}, "null handle"),
        ({"device": "host", "stream": 0}, "host device has no context or stream"),
    ],
)
def test_what_is_no_handle_is_refused(options, message):
    with pytest.raises(onnxgpu.UsageError, match=message):
        onnxgpu.Session(MODEL, **options)


def test_a_session_on_a_callers_stream_never_falls_back_on_the_host(monkeypatch):
    def missing():
        raise onnxgpu.DeviceError("no NVIDIA driver was found")

    monkeypatch.setattr(driver, "api", missing)
    with pytest.raises(onnxgpu.DeviceError, match="no NVIDIA driver"):
        onnxgpu.Session(MODEL, stream=0)


@pytest.mark.gpu
@pytest.mark.parametrize("given", ["context", "stream", "both"])
def test_a_context_made_by_the_caller_stays_usable(given):
    cu = driver.api()
    before = int(check(cu.cuCtxGetCurrent()))
    parameters = [] if cuda.bindings.__version__.startswith("12.") else [None]
    context = check(cu.cuCtxCreate(*parameters, 0, check(cu.cuDeviceGet(0))))
    stream = check(cu.cuStreamCreate(0))
    check(cu.cuCtxPopCurrent())
    options = {
        "context": {"context": context},
        "stream": {"stream": stream},
        "both": {"context": int(context), "stream": stream},
    }
    with onnxgpu.Session(MODEL, precision="fp32", **options[given]) as session:
        check_session(session, MODEL, {"x": X})
        held = session.to_device(X)
        owner = check(
            cu.cuPointerGetAttribute(cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_CONTEXT, held.memory.address)
        )
        assert int(owner) == int(context)
        assert int(check(cu.cuCtxGetCurrent())) == before
    with pytest.raises(onnxgpu.UsageError, match="another context"):
        onnxgpu.Session(MODEL, context=driver.primary_context(0).handle, stream=stream)
    assert int(check(cu.cuCtxGetCurrent())) == before

    check(cu.cuCtxPushCurrent(context))
    memory, back = check(cu.cuMemAlloc(64)), np.zeros(16, np.uint32)
    check(cu.cuMemsetD32Async(memory, 7, 16, stream))
    check(cu.cuStreamSynchronize(stream))
    check(cu.cuMemcpyDtoH(back, memory, 64))
    assert back.tolist() == [7] * 16
    check(cu.cuCtxDestroy(context))
    del held  # whose memory went with the context
    gc.collect()
    assert int(check(cu.cuCtxGetCurrent())) == before
    with onnxgpu.Session(MODEL, device="cuda", precision="fp32") as session:
        check_session(session, MODEL, {"x": X})


@pytest.mark.gpu
def test_the_device_must_be_the_contexts():
    with pytest.raises(onnxgpu.UsageError, match=r"cuda:1, but the context .* is on cuda:0"):
        onnxgpu.Session(MODEL, device="cuda:1", context=driver.primary_context(0).handle)


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["side", "default", "the session's own"])
@pytest.mark.parametrize("way", ["run", "run with free sizes", "bind"])
def test_a_thousand_rounds_on_torchs_stream_have_no_race_and_no_copy_to_the_host(way, kind, torch, monkeypatch):
    stream = torch.cuda.default_stream() if kind == "default" else torch.cuda.Stream()
    options = {} if kind == "the session's own" else {"stream": stream}
    if way == "run with free sizes":
        session, want = onnxgpu.Session(FREE, precision="fp32", dynamic=["rows"], **options), lambda x: expected_of(x).T
    else:
        session, want = onnxgpu.Session(MODEL, precision="fp32", **options), expected_of
    with session, torch.cuda.stream(stream):
        x, y = torch.zeros(256, 256, device="cuda"), torch.zeros(256, 256, device="cuda")
        binding, wrong = session.bind({"x": x}, outputs={"y": y}), torch.zeros((), dtype=torch.int64, device="cuda")
        monkeypatch.setattr("onnxgpu.devices.cuda.queue.CudaQueue.download", None)
        for round_number in range(1000):
            torch.cuda._sleep(50_000 * (round_number % 3))  # so that the input is late, or the output's reader is
            x.normal_()
            if way == "bind":
                binding.run(None if options else stream)
            else:
                y = torch.from_dlpack(session.run(None, {"x": x})[0])
            torch.cuda._sleep(50_000 * (round_number % 2))
            wrong += (y != want(x)).sum()
        assert wrong.item() == 0


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graph", [True, False])
@pytest.mark.parametrize("is_sessions_stream", [True, False])
def test_a_binding_is_recorded_in_torchs_graph(is_sessions_stream, cuda_graph, torch):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    options = {"stream": stream} if is_sessions_stream else {}
    with onnxgpu.Session(MODEL, precision="fp32", cuda_graph=cuda_graph, **options) as session:
        source, x, wide = (torch.zeros(256, n, device="cuda") for n in (256, 256, 512))
        binding = session.bind({"x": x}, outputs={"y": wide[:, ::2]})
        with torch.cuda.graph(graph, stream=stream):
            x.copy_(source * 2)
            binding.run(None if is_sessions_stream else torch.cuda.current_stream())
            result = wide + 1
        for _ in range(3):
            source.normal_()
            graph.replay()
            assert torch.equal(result[:, ::2], expected_of(source * 2) + 1) and (result[:, 1::2] == 1).all()


@pytest.mark.gpu
def test_what_cannot_be_captured_says_so_and_leaves_the_capture_whole(torch):
    stream, graph, x = torch.cuda.Stream(), torch.cuda.CUDAGraph(), torch.ones(8, device="cuda")
    with onnxgpu.Session(model([node("NonZero", "x", "y")], "x"), stream=stream) as session:
        binding, dropped = session.bind({"x": x}), session.bind({"x": x})
        with torch.cuda.graph(graph, stream=stream):
            with pytest.raises(onnxgpu.UsageError, match="several segments"):
                binding.run()
            for call in (lambda: session.run(None, {"x": x}), binding.read, binding.synchronize):
                with pytest.raises(onnxgpu.UsageError, match="cannot be captured"):
                    call()
            del dropped  # its memory is freed in the middle of the capture
            x += 1
        graph.replay()
        assert x.tolist() == [2] * 8


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "cuda.core"])
def test_cupys_arrays_go_in_and_out_on_another_librarys_stream(library):
    cupy = pytest.importorskip("cupy")
    if library == "cupy":
        stream = current = cupy.cuda.Stream(non_blocking=True)
        context = cupy.cuda.driver.ctxGetCurrent()
    else:
        (gpu := pytest.importorskip(library).Device()).set_current()
        stream, context = gpu.create_stream(), gpu.context
        current = cupy.cuda.Stream.from_external(stream)
    with onnxgpu.Session(MODEL, precision="fp32", context=context, stream=stream) as session, current:
        assert session.device.stream == current.ptr
        x, y = cupy.asarray(X), cupy.zeros((256, 256), cupy.float32)
        (returned,) = session.run(None, {"x": x.T})
        session.bind({"x": x}, outputs={"y": y}).run()
        np.testing.assert_array_equal(cupy.asarray(returned).get(), np.maximum(X.T[:, ::-1], 0).T)
        np.testing.assert_array_equal(y.get(), np.maximum(X[:, ::-1], 0).T)


@pytest.mark.gpu
@pytest.mark.parametrize("protocol", ["from_dlpack", "as_tensor"])
def test_an_array_of_a_run_that_returned_early_is_whole_when_it_is_taken(protocol, torch):
    with onnxgpu.Session(FREE, device="cuda", precision="fp32", dynamic=["rows"]) as session:
        x = session.to_device(X)
        session.run(None, {"x": session.to_device(-X)})
        with torch.cuda.stream(torch.cuda.ExternalStream(session.device.stream)):
            torch.cuda._sleep(100_000_000)
        (y,) = session.run(None, {"x": x})
        taken = torch.from_dlpack(y) if protocol == "from_dlpack" else torch.as_tensor(y, device="cuda")
        np.testing.assert_array_equal(taken.cpu().numpy(), np.maximum(X[:, ::-1], 0))
