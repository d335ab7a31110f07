"""Makes the plans and kernels for one architecture."""

from __future__ import annotations

import dataclasses
import platform
from collections.abc import Mapping, Sequence

from onnxgpu.bundle.coverage import Coverage
from onnxgpu.bundle.dimensions import Bounds, Space
from onnxgpu.bundle.kernels import kernel_members
from onnxgpu.bundle.manifest import Build
from onnxgpu.bundle.plans import kernels_of, plan_members, settled
from onnxgpu.bundle.rehearsal import Example, Rehearsal
from onnxgpu.devices.copies import COPY_KERNELS
from onnxgpu.devices.toolchain import nvrtc
from onnxgpu.devices.toolchain.compilers import HostCompiler, Nvrtc
from onnxgpu.errors import UnsupportedError, UsageError
from onnxgpu.executor.context import ExecutionContext
from onnxgpu.plan.codec import CodecError
from onnxgpu.plan.options import HOST, Target
from onnxgpu.planner.planner import Planner


@dataclasses.dataclass(frozen=True)
class Built:
    build: Build
    members: dict[str, bytes]
    read_inputs: frozenset[str]  # whose values the plans depend on


def build_for(
    target: Target,
    context: ExecutionContext,
    examples: Sequence[Example],
    bounds: Mapping[str, Bounds | None],
    earlier: Build | None,
) -> Built:
    """Builds the plans and kernels for a target. For the session's device, all that it has planned so far is kept.

    So is the build `earlier`, if the session runs on one.
    """
    engine, own = context.engine, context.planner
    if target == engine.device.target:
        planner, runner = own, own
        own.plan_deferred()
    elif own.options.tune:
        raise UsageError(f"tuning times the kernels, so it needs a GPU of the architecture {target.arch}")
    else:
        planner = Planner(own.graph, own.outputs, dataclasses.replace(own.options, target=target))
        runner = Planner(own.graph, own.outputs, own.options)
    if target.arch == engine.device.target.arch:  # with any number of multiprocessors, the device must load the kernels
        compiler = engine.device.compiler
    else:
        compiler = HostCompiler() if target.arch == HOST.arch else Nvrtc(target.arch)

    spaces = [Space(own.graph, example.feeds, bounds) for example in examples]
    rehearsal = Rehearsal(planner, runner, context)
    coverage = Coverage(rehearsal, earlier if planner is own else None)
    for example in examples:
        # A session's own runs have their plans, and `bind` can use those too.
        is_planned = example.values is None and planner is own
        if not is_planned and not rehearsal.path_of(example, is_specialised=True)[-1].is_last:
            raise UsageError(f"the model's path depends on its data, so a bundle for {target.arch} needs samples")
    for each in (planner, runner):
        each.history.free.update(symbol for space in spaces for symbol in space.symbols)
    for example, space in zip(examples, spaces, strict=True):
        if space.dimensions:
            coverage.cover(example, space)

    plans = [plan._replace(first=settled(plan.first)) for plan in planner.all_plans()]
    kernels = [kernel for plan in plans for kernel in kernels_of(plan.first)]
    try:
        members = plan_members(own.graph, target.arch, plans)
    except CodecError as error:
        raise UnsupportedError(f"the model's plan cannot be saved: {error}") from None
    binaries = compiler.binaries((kernel.source for kernel in kernels), engine.progress)
    for kernel in COPY_KERNELS:  # each is a whole program, which shares a binary with no other
        binaries |= compiler.binaries([kernel.source])
    members |= kernel_members(target.arch, binaries, compiler.suffix)
    build = Build(
        target.arch,
        planner.options.target.multiprocessors,
        max((kernel.shared_bytes for kernel in kernels), default=0),
        len(plans),
        len(binaries),
        platform.machine() if target.arch == HOST.arch else "",
        tuple(coverage.spans),
        tuple(coverage.gaps),
        0 if target.arch == HOST.arch else max(map(nvrtc.cuda_major_of, binaries.values())),
        max((kernel.cluster for kernel in kernels), default=1),
    )
    return Built(build, members, frozenset(name for plan in plans for name in plan.read_inputs))
