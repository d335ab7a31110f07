"""Gives a session a bundle's plans and kernels, or says why they do not fit."""

from __future__ import annotations

import platform
import warnings
from dataclasses import dataclass, replace

from onnxgpu.bundle import BundleWarning
from onnxgpu.bundle.archive import Archive
from onnxgpu.bundle.kernels import BundledCompiler
from onnxgpu.bundle.manifest import Build, Manifest, SavedOptions
from onnxgpu.bundle.operators import fingerprints
from onnxgpu.bundle.plans import BundledPlans
from onnxgpu.codegen import backends
from onnxgpu.devices.device import Device
from onnxgpu.loader import Model
from onnxgpu.plan.environment import default_precision
from onnxgpu.plan.options import Options, Target
from onnxgpu.planner.planner import Planner
from onnxgpu.support import release


@dataclass(frozen=True)
class Bundle:
    manifest: Manifest
    build: Build | None  # the one in use
    notice: str | None  # why none is


def default_options(model: Model) -> SavedOptions:
    """Returns the options that hold where none is given: a bundle's own, or else the environment's."""
    return model.bundle.manifest.options if model.bundle else SavedOptions().overridden(precision=default_precision())


def planning_options(target: Target, options: SavedOptions) -> Options:
    tier = backends.named(options.tier).name if options.tier else None
    return Options(target, options.precision, tier, frozenset(options.disable), options.tune)


def open_bundle(archive: Archive, options: SavedOptions, planner: Planner, device: Device) -> Bundle:
    manifest, arch = archive.manifest, device.target.arch
    build = next((x for x in manifest.builds if x.arch == arch), None)
    misfit = _misfit(manifest, build, options, planner, device)
    if build is not None and misfit is None:
        # Plans that are made later then come to the same tiles, and often find their kernels in the bundle.
        target = replace(
            device.target, multiprocessors=max(1, build.multiprocessors), cluster_limit=device.target.largest_cluster
        )
        planner.options = replace(planner.options, target=target)
        planner.shelf = BundledPlans(archive, arch, planner.graph)
        why = "the bundle lacks kernels for these sizes, this path through the model, or profiling"
        device.compiler = BundledCompiler(device.compiler, archive, arch, why)
        return Bundle(manifest, build, None)
    device.compiler = BundledCompiler(device.compiler, archive, None, f"the bundle {misfit}")
    notice = f"the bundle {misfit}, so its plans and kernels are rebuilt from the model inside"
    warnings.warn(notice, BundleWarning, stacklevel=3)
    return Bundle(manifest, None, notice)


def _misfit(
    manifest: Manifest, build: Build | None, asked: SavedOptions, planner: Planner, device: Device
) -> str | None:
    saved, options, target = manifest.options, planner.options, planner.options.target
    if manifest.release != release.identity():
        return f"was compiled by another release of onnxgpu ({manifest.version or 'unknown'})"
    if build is None:
        built = " and ".join(x.arch for x in manifest.builds) or "no device"
        return f"was compiled for {built}, and this device is {target.arch}"
    if build.machine not in ("", platform.machine()):
        return f"was compiled for {build.machine} processors, and this one is {platform.machine()}"
    if build.cuda > device.driver_version // 1000:
        return f"was compiled for CUDA {build.cuda}, and this driver is for CUDA {device.driver_version // 1000}"
    if build.shared_bytes > target.shared_memory:
        return f"needs {build.shared_bytes:,} bytes of shared memory, and this device has {target.shared_memory:,}"
    if build.cluster > target.largest_cluster:
        return f"needs clusters of {build.cluster} blocks, and this device's have at most {target.largest_cluster}"
    differences = {
        f"the precision {saved.precision}": saved.precision != asked.precision,
        "another tier": backends.best(planning_options(target, saved)) is not backends.best(options),
        "other optimisations": set(saved.disable) != set(asked.disable),
        "other outputs": saved.fetch != asked.fetch,
        "no tuning": asked.tune and not saved.tune,
    }
    if differing := [what for what, differs in differences.items() if differs]:
        return f"was compiled with {' and '.join(differing)}"
    registered = fingerprints(planner.graph) if manifest.operators else {}
    if changed := [name for name, now in registered.items() if manifest.operators.get(name, now) != now]:
        return f"was compiled with another version of the custom operator {changed[0]}"
    return None
