"""What planning depends on besides the model and the sizes."""

import functools
from dataclasses import dataclass

from onnxgpu.errors import UsageError

PRECISIONS = ("tf32", "fp32", "fp16")
OPTIMISATIONS = ("fusion", "layout", "aliasing", "reuse", "overlap")


@functools.cache
def capability_of(arch: str) -> int:
    """Returns an architecture's compute capability without its point: 90 for sm_90a or compute_90a, 0 for the host."""
    return int(arch.partition("_")[2].rstrip("af") or 0)


PORTABLE_CLUSTER = 8  # blocks, which every GPU with clusters can launch


@dataclass(frozen=True)
class Target:
    """What kernels are chosen for. A plan is right on any number of multiprocessors, if its clusters fit."""

    arch: str  # "sm_90a", or "host"
    shared_memory: int  # bytes that one block may use
    multiprocessors: int
    cluster_limit: int = 16  # less if the real device has fewer multiprocessors than kernels are chosen for

    @property
    def capability(self) -> int:
        return capability_of(self.arch)

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90

    @property
    def has_clusters(self) -> bool:
        return self.capability >= 90 or self == HOPPER_ON_HOST

    @property
    def largest_cluster(self) -> int:
        """A cluster lies in one of at most 8 groups of multiprocessors, and only the data centre's GPUs allow 16."""
        if not self.has_clusters:
            return 1
        return self.cluster_limit if self.capability < 110 and self.multiprocessors > 8 * 15 else PORTABLE_CLUSTER


HOST = Target("host", 48 * 1024, 8)
HOPPER_ON_HOST = Target("host", 227 * 1024, 8)
host_targets = [HOST]  # a host device takes the last, which differs only while a test emulates a back end
_KNOWN_TARGETS = {
    target.arch: target
    for target in (
        HOST,
        Target("sm_60", 48 * 1024, 56),
        Target("sm_61", 48 * 1024, 28),
        Target("sm_70", 96 * 1024, 80),
        Target("sm_75", 64 * 1024, 40),
        Target("sm_80", 163 * 1024, 108),
        Target("sm_86", 99 * 1024, 82),
        Target("sm_87", 163 * 1024, 16),
        Target("sm_89", 99 * 1024, 128),
        Target("sm_90a", 227 * 1024, 132),
        Target("sm_100", 227 * 1024, 148),
        Target("sm_103", 227 * 1024, 148),
        Target("sm_110", 227 * 1024, 20),
        Target("sm_120", 99 * 1024, 170),
        Target("sm_121", 99 * 1024, 48),
    )
}
GPU_ARCHITECTURES = tuple(arch for arch in _KNOWN_TARGETS if arch != HOST.arch)


def target_named(arch: str) -> Target:
    """Returns a typical GPU of an architecture."""
    arch = "sm_90a" if arch == "sm_90" else arch
    if arch not in _KNOWN_TARGETS:
        raise UsageError(f"unknown architecture {arch!r}; choose one of {', '.join(_KNOWN_TARGETS)}")
    return _KNOWN_TARGETS[arch]


@dataclass(frozen=True)
class Options:
    """The target, and the user's choices of how to plan for it."""

    target: Target
    precision: str = "tf32"
    tier_limit: str | None = None  # the highest back end to use
    disabled: frozenset[str] = frozenset()
    tune: bool = False

    def __post_init__(self) -> None:
        for what, given, allowed in (
            ("precision", [self.precision], PRECISIONS),
            ("optimisation", sorted(self.disabled), OPTIMISATIONS),
        ):
            for value in given:
                if value not in allowed:
                    raise UsageError(f"unknown {what} {value!r}; choose from {', '.join(allowed)}")

    def allows(self, optimisation: str) -> bool:
        return optimisation not in self.disabled
