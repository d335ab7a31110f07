"""The sanitizer's cases reach every template, as far as that can be told without a GPU."""

import functools

import pytest

from onnxgpu import loader
from onnxgpu.devices.opening import open_device
from onnxgpu.devices.toolchain import compilers, unity_build
from onnxgpu.feeds.free_sizes import free_sizes
from onnxgpu.generation import sampler
from onnxgpu.plan.options import Options, target_named
from onnxgpu.planner.lowering.feed import Donation, Feed
from onnxgpu.planner.planner import Planner
from tests.memory.poison import poisoned
from tests.sanitize.__main__ import is_as_expected
from tests.sanitize.cases import GROUPS
from tests.sanitize.group import FAULTY, run_case
from tests.sanitize.sampling import run_sampling
from tests.support.architecture import has, require
from tests.support.launched import VARIANTS, kinds_of

PLANNED = [group for group in GROUPS if group != "copies"]  # the runtime launches those, and never early


class ReachedCutError(Exception):
    pass


def first_segment(case):
    graph, segments = loader.load(case.model).graph, []
    options = Options(target_named("sm_90a"), case.options.get("precision", "tf32"), case.options.get("tier"))
    free = free_sizes(graph, case.options.get("dynamic", ()))
    planner = Planner(graph, [info.name for info in graph.outputs], options, free)
    feeds = {name: Feed.describe(x) for name, x in case.feeds.items()}
    feeds |= {name: feeds[name]._replace(donation=Donation(output)) for output, name in case.donors.items()}

    def stop(segment):
        segments.append(segment)
        raise ReachedCutError

    with case.with_its_tile(), pytest.raises(ReachedCutError):
        planner.extend(feeds, planner.symbols(feeds), [], stop)
    return segments[0]


@functools.cache
def kernels_for(group):
    """One for each kind that a case is for."""
    found = {}
    for case in GROUPS[group]():
        kernels = [launch.kernel for launch in first_segment(case).launches]
        for kind in case.kinds.split(", "):
            found[kind] = next((kernel for kernel in kernels if kind in kinds_of(kernel)), None)
            assert found[kind], f"a case for {kind} plans {list(map(kinds_of, kernels))}"
    return found


def included(source):
    return {x for name in unity_build.INCLUDE.findall(source) for x in (name, *included(compilers.templates()[name]))}


def test_every_template_and_variant_has_a_case():
    kernels = {kind: kernel for group in PLANNED for kind, kernel in kernels_for(group).items()}
    reached = set().union(*(included(kernel.source) for kernel in (*kernels.values(), *sampler.KERNELS.values())))
    assert set(compilers.templates()) - reached == {
        "batched_copy.cuh",
        "strided_copy.cuh",
        "user_kernel.cuh",
        "user_host.h",
    }
    variants = {f"{x} ({name})" for name, (families, _) in VARIANTS.items() for x in families.split()}
    assert variants - set(kernels) == set(GROUPS["copies"]()[0].kinds.split(", "))


def test_the_padding_after_a_partial_chunk_reaches_no_answer(device, tensor_cores):
    require(device, "mma")
    with poisoned():
        for case in GROUPS["partial-chunks"]():
            run_case(case, device)


def test_the_kernel_for_few_rows_reads_only_what_is_written(device, tensor_cores):
    require(device, "mma")
    with poisoned():
        for case in GROUPS["few-rows"]():
            run_case(case, device)


def test_portable_attention_reads_only_what_is_written(device):
    with poisoned():
        for case in GROUPS["attention-portable"]():
            run_case(case, device)


@pytest.mark.slow
@pytest.mark.parametrize("group", ["turing", "splits", "attention-masked", "shared-rows", "classical", "direct"])
def test_these_kernels_read_only_what_is_written(device, tensor_cores, group):
    with poisoned():
        for case in GROUPS[group]():
            if has(device, case.options.get("tier", "portable")):
                run_case(case, device)


@pytest.mark.parametrize("group", [x for x in GROUPS if "wgmma" in x or "cluster" in x])
def test_hoppers_kernels_read_only_what_is_written(device, hopper, group):
    require(device, "wgmma")
    with poisoned():
        for case in GROUPS[group]():
            run_case(case, device)


def test_the_sampling_kernels_are_launched(device):
    opened = open_device(device)
    with poisoned():
        opened.while_current(run_sampling, opened)


def test_the_copies_are_launched(device):
    run_case(*GROUPS["copies"](), device)


@pytest.mark.parametrize("group", PLANNED)
def test_no_load_can_move_above_the_wait_for_earlier_kernels(group):
    """The compiler hoists non-coherent loads over griddepcontrol.wait, which would race with the producer."""
    for kernel in set(kernels_for(group).values()):
        ptx = compilers.Nvrtc("compute_90a").ptx(kernel.source)
        assert "griddepcontrol.wait" in ptx and "ld.global.nc" not in ptx and "ldu." not in ptx


def test_the_planted_kernel_compiles_and_a_restricted_pointer_would_be_seen():
    source = '#include "scalar.cuh"\n__global__ void f(const float* __restrict__ x, float* __restrict__ y) { *y = *x; }'
    assert "ld.global.nc" in compilers.Nvrtc("compute_90a").ptx(source)
    assert "ld.global.nc" not in compilers.Nvrtc("compute_90a").ptx(FAULTY.source)


@pytest.mark.parametrize(
    ("status", "log", "is_clean"),
    [
        (0, "launched: map\n========= ERROR SUMMARY: 0 errors", True),
        (0, "launched: map\n========= ERROR SUMMARY: 10 errors", False),
        (0, "launched: map\n========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)", False),
        (1, "Traceback\n========= ERROR SUMMARY: 0 errors", False),
    ],
)
def test_only_a_finished_run_with_no_report_is_clean(status, log, is_clean):
    assert is_as_expected("memcheck", "mma", status, log) == is_clean
