"""The same tests run on the host device and, with `--device cuda`, on a GPU."""

import contextlib
import os
from pathlib import Path

import pytest

from onnxgpu.codegen import backends
from onnxgpu.devices.toolchain.compilers import HostCompiler
from onnxgpu.support import system
from tests.memory import checked
from tests.support.architecture import description_of_the_gpu, require, skipping_what_only_hopper_has_room_for
from tests.support.tiles import is_for_wgmma, with_tile

pytest.register_assert_rewrite("tests.validation.reference.support")

# These have tests of half a minute, which must neither start last nor wait for each other.
LONG_ON_A_GPU = ("test_interrupts.py", "test_planning_ahead.py", "test_installation.py", "test_self_test.py")


def pytest_addoption(parser):
    parser.addoption("--device", default="host", choices=("host", "cuda"), help="where models run")
    parser.addoption("--slow", action="store_true", help="on the host device, run the slow tests instead of the others")
    parser.addoption("--device-only", action="store_true", help="only tests that take the device or need a GPU")
    parser.addoption("--poison", action="store_true", help="fill memory that holds no value with NaN")
    parser.addoption("--asan", action="store_true", help="build host kernels with AddressSanitizer")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu: needs a GPU, so it runs only with --device cuda")
    config.addinivalue_line("markers", "slow: takes long on the host device, so it runs there only with --slow")
    os.environ.setdefault("ONNXGPU_CACHE_DIR", str(Path(config.rootpath, ".pytest_cache", "onnxgpu")))
    os.environ["ONNXGPU_CACHE_PLANS"] = "0"  # tests count plans, and some plant faults in them
    os.environ.setdefault("ONNXGPU_VERIFY_IR", "1")
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"  # pandas may load Arrow, whose own takes ASan's addresses
    for name in "ONNXGPU_DEVICE", "ONNXGPU_PRECISION":
        os.environ.pop(name, None)
    if config.getoption("--device") == "cuda":
        if config.getoption("--asan"):
            raise pytest.UsageError("--asan is for the host device")
        from onnxgpu.devices.cuda import driver
        from onnxgpu.errors import DeviceError

        try:
            driver.api()
        except DeviceError as error:
            raise pytest.UsageError(f"--device cuda needs a GPU: {error}") from None


def pytest_collection_modifyitems(config, items):
    is_on_host = config.getoption("--device") == "host"

    def is_selected(item):
        needs_gpu, is_slow = (item.get_closest_marker(name) is not None for name in ("gpu", "slow"))
        if config.getoption("--device-only") and not needs_gpu and "device" not in item.fixturenames:
            return False
        return not is_on_host or (not needs_gpu and is_slow == config.getoption("--slow"))

    config.hook.pytest_deselected(items=[item for item in items if not is_selected(item)])
    items[:] = filter(is_selected, items)
    if not is_on_host and hasattr(config, "workerinput"):
        items[:] = _with_long_tests_spread(items)


def pytest_terminal_summary(terminalreporter, config):
    if config.getoption("--device") == "cuda":
        terminalreporter.write_line(description_of_the_gpu())


def _with_long_tests_spread(items):
    """pytest-xdist begins by giving each worker a run of neighbours from the first quarter."""
    long = [item for item in items if item.path.name in LONG_ON_A_GPU]
    ordered = [item for item in items if item.path.name not in LONG_ON_A_GPU]
    for number, item in enumerate(long):
        ordered.insert(number * max(len(long), len(items) // 4) // len(long), item)
    return ordered


@pytest.fixture(scope="session", autouse=True)
def skipping_without_a_host_device():
    """Where the system has no host device, a test is skipped at the point where it needs one."""
    with pytest.MonkeyPatch.context() as patch:
        if system.HOST_DEVICE_OBSTACLE:
            patch.setattr(HostCompiler, "binaries", lambda *_, **__: pytest.skip(system.HOST_DEVICE_OBSTACLE))
        yield


@pytest.fixture(scope="session", autouse=True)
def memory_checks(request):
    with checked(poison=request.config.getoption("--poison"), asan=request.config.getoption("--asan")):
        yield


@pytest.fixture
def device(request):
    return request.config.getoption("--device")


@pytest.fixture
def tensor_cores():
    """Makes the host device take the mma.sync kernels, whose instructions it emulates slowly."""
    with backends.emulating("mma"), backends.emulating("turing"):
        yield


@pytest.fixture
def hopper(tensor_cores):
    """Makes the host device take the wgmma kernels too, and gives it clusters and an H100's shared memory."""
    with backends.emulating("wgmma"):
        yield


@pytest.fixture
def use_tile(request):
    """A function that makes every kernel of a tile's kind take that tile, until the test ends.

    A test that has a device is skipped on a GPU that cannot run the tile.
    """

    def use(tile):
        if is_for_wgmma(tile) and "device" in request.fixturenames:
            require(request.getfixturevalue("device"), "wgmma")
        stack.enter_context(with_tile(tile))

    with skipping_what_only_hopper_has_room_for(), contextlib.ExitStack() as stack:
        yield use
