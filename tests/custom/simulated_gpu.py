"""A driver and libraries over host memory, for what callbacks do. Kernels are only noted, never run.

Work waits in the stream until something synchronises, and a capture forbids what the real one does.
"""

import ctypes
from types import SimpleNamespace

import numpy as np
from cuda import pathfinder
from cuda.bindings import driver as bindings

from onnxgpu.devices.cuda import driver, libraries
from tests.support import mock_driver

STREAM, HANDLE = 0x7F00_0000_1000, 0x7F00_0000_2000  # beyond 32 bits, which is all that ctypes passes of an int
OK, REFUSED = bindings.CUresult.CUDA_SUCCESS, bindings.CUresult.CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED
POINTER, INT = ctypes.c_void_p, ctypes.c_int


def _floats(address, *shape):
    return np.ctypeslib.as_array(ctypes.cast(address, ctypes.POINTER(ctypes.c_float)), shape)


class SimulatedGpu:
    def __init__(self, monkeypatch, gpus=1, stream=STREAM):
        self._stream = stream
        self.log, self.overlaps = [], []
        self._queue, self._recording, self._status, self._kept = [], None, 0, []
        own = driver.CudaContext.own
        mock_driver.install(monkeypatch, *[mock_driver.H100] * gpus)
        monkeypatch.setattr(driver.CudaContext, "own", own)
        monkeypatch.setattr("onnxgpu.devices.cuda.staging.api", driver.api)
        monkeypatch.setattr(
            "onnxgpu.devices.toolchain.compilers.Nvrtc.binaries", lambda _, texts, *__: dict.fromkeys(texts, b"")
        )
        monkeypatch.setattr("onnxgpu.devices.toolchain.compilers.Nvrtc.compiles_singly", False)
        monkeypatch.setattr("onnxgpu.devices.toolchain.compilers.Nvrtc.identity", "simulated")
        monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda name: SimpleNamespace(abs_path=name))
        monkeypatch.setattr(libraries, "ctypes", SimpleNamespace(**vars(ctypes) | {"CDLL": self._library}))
        vars(driver.api()).update(
            cuGetErrorString=lambda status: (OK, b"as simulated"),
            cuStreamCreate=lambda flags: (OK, STREAM),
            cuMemAlloc=self._allocate,
            cuMemHostAlloc=self._allocate,
            cuMemHostGetDevicePointer=lambda address, flags: (OK, address),
            **dict.fromkeys(("cuMemcpyHtoDAsync", "cuMemcpyDtoHAsync", "cuMemcpyDtoDAsync"), self._copy),
            cuLaunchKernelEx=self._launch,
            cuStreamSynchronize=self._synchronize,
            cuEventSynchronize=self._synchronize,
            cuStreamIsCapturing=lambda stream: (OK, bindings.CUstreamCaptureStatus(self._status)),
            cuStreamBeginCapture=self._begin,
            cuStreamEndCapture=self._end,
            cuGraphInstantiate=lambda graph, flags: (OK, graph),
            cuGraphLaunch=lambda graph, stream: self._enqueue(*graph),
        )

    def _is_refused(self):
        self._status = 2 if self._status else 0
        return bool(self._status)

    def _enqueue(self, *work):
        (self._recording if self._status else self._queue).extend(work)
        return (OK,)

    def _allocate(self, nbytes, flags=0):
        self._kept.append(np.zeros(nbytes, np.uint8))
        return (REFUSED, 0) if self._is_refused() else (OK, self._kept[-1].ctypes.data)

    def _copy(self, destination, source, nbytes, stream):
        assert stream == self._stream
        return self._enqueue(lambda: ctypes.memmove(destination, source, nbytes))

    def _launch(self, config, *_):
        if not self._status:
            self.overlaps.append(config.numAttrs > 0)
        return (OK,)

    def _synchronize(self, stream):
        if self._is_refused():
            return (REFUSED,)
        while self._queue:
            self._queue.pop(0)()
        return (OK,)

    def _begin(self, stream, mode):
        self._recording, self._status = [], 1
        return (OK,)

    def _end(self, stream):
        status, self._status = self._status, 0
        return OK if status == 1 else REFUSED, self._recording

    def _library(self, name):
        def create(address):
            ctypes.c_void_p.from_address(address).value = HANDLE
            return self._is_refused()

        def sgemm(handle, transposes_a, transposes_b, m, n, k, alpha, a, lda, b, ldb, beta, c, ldc):
            factor, keep = (_floats(x, 1)[0] for x in (alpha, beta))
            if transposes_a or transposes_b or lda < m or ldb < k or ldc < m:
                return 7
            a, b, c = _floats(a, k, lda).T[:m], _floats(b, n, ldb).T[:k], _floats(c, n, ldc).T[:m]  # column-major
            self._enqueue(lambda: np.copyto(c, factor * (a @ b) + keep * c))

        status_name = ctypes.create_string_buffer(b"STATUS_INVALID_VALUE")
        describe = ctypes.CFUNCTYPE(POINTER, INT)(lambda status: ctypes.addressof(status_name))
        suffix = "_v2" if name == "cublas" else ""
        prototypes = {
            f"{name}Create{suffix}": ([POINTER], create),
            f"{name}Destroy{suffix}": ([POINTER], None),
            f"{name}SetStream{suffix}": ([POINTER, POINTER], None),
            "cublasSetWorkspace_v2": ([POINTER, POINTER, ctypes.c_size_t], None),
            "cublasSgemm_v2": ([POINTER, *[INT] * 5, POINTER, *[POINTER, INT] * 2, POINTER, POINTER, INT], sgemm),
        }
        functions = {title: self._function(title, *entry) for title, entry in prototypes.items()}
        return functions | dict.fromkeys(("cublasGetStatusName", "cudnnGetErrorString"), describe)

    def _function(self, name, parameters, body):
        def logged(*arguments):
            self.log.append((name, *arguments))
            return int((body and body(*arguments)) or 0)

        # As in a real library, the caller's side knows no parameter types.
        return ctypes.cast(ctypes.CFUNCTYPE(INT, *parameters)(logged), ctypes.CFUNCTYPE(INT))
