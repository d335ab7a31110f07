"""The engine: all that a session's execution contexts share."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from onnxgpu.devices.device import Device
from onnxgpu.devices.memory.growth import GROWTHS, Growth
from onnxgpu.devices.opening import open_queue
from onnxgpu.devices.queue import CommandQueue
from onnxgpu.devices.toolchain.compilers import Progress
from onnxgpu.errors import UsageError
from onnxgpu.executor.callbacks import CallbackResources
from onnxgpu.executor.constants import Constants
from onnxgpu.loader import Node
from onnxgpu.plan.data import Kernel
from onnxgpu.planner.emit import kernel_observer
from onnxgpu.planner.planner import Planner


@dataclass
class Statistics:
    """Counts of a session's work."""

    compiled_kernels: int = 0  # that the cache lacked
    plans: int = 0  # times that the model was lowered
    captures: int = 0
    launches: int = 0  # in the latest run
    segments: int = 0  # in the latest run


class Engine:
    """A model's weights, plans and loaded kernels on one device.

    These only grow. Each part is added in one step once it is complete, and never changes after that. So runs read
    them without a lock, while another thread plans or compiles, and an interrupt leaves nothing half made.
    """

    def __init__(
        self,
        device: Device,
        planner: Planner,
        *,
        uses_graphs: bool,
        memory_limit: int | None,
        growth: Growth,
        progress: Progress | None,
        seed: int,
    ) -> None:
        self.device, self.planner, self.options = device, planner, planner.options
        self.uses_graphs, self.memory_limit, self.growth, self.progress = uses_graphs, memory_limit, growth, progress
        device.budget.limit = memory_limit
        self.constants = Constants()
        self.callback_resources = CallbackResources(device, self.options, memory_limit)
        self.tunings: dict[str, bytes] = {}  # by their names in the cache, so that all contexts choose alike
        self.seed, self.random_streams = seed, itertools.count()  # a number for each context that draws random numbers
        self.statistics = Statistics()
        self.host_nodes: dict[str, Node] = {}  # that have run in Python
        self.is_closed = False

    def require_open(self) -> None:
        if self.is_closed:
            raise UsageError("the session is closed; open a new one")

    def open_queue(self) -> CommandQueue:
        """A queue for a new execution context."""
        queue = open_queue(self.device)
        is_exact = self.memory_limit is not None or self.growth is GROWTHS["exact"]
        queue.pool.growth = GROWTHS["exact"] if is_exact else self.growth
        queue.pool.page_bytes = 1 if is_exact else self.device.page_bytes
        return queue

    @contextlib.contextmanager
    def compiling_while_planning(self) -> Iterator[None]:
        """Within the block, each kernel that is planned starts to compile at once."""
        with self.device.compiler.compiling_ahead() as start:

            def observe(kernel: Kernel) -> None:
                if self.device.missing([kernel]):
                    start(kernel.source)

            token = kernel_observer.set(observe)
            try:
                yield
            finally:
                kernel_observer.reset(token)

    def close(self) -> None:
        """Frees the weights and the kernels. No context may be in use."""
        self.device.close()
        self.constants.close()
        self.callback_resources.close()
