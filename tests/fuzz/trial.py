"""Runs a sample's optimised, plain and general plans in one setting, and holds them to the oracle."""

import contextlib
import random
import traceback
from dataclasses import dataclass
from unittest import mock

import numpy as np

from onnxgpu import Session
from onnxgpu.codegen import backends
from onnxgpu.codegen.backends.mma import decode
from onnxgpu.codegen.shared_rows import held, tiling
from onnxgpu.codegen.shared_rows import kernel as shared_rows
from onnxgpu.devices.toolchain.compilers import HostCompiler, Nvrtc
from onnxgpu.devices.toolchain.wgmma_hazards import hazards
from onnxgpu.inspection.planning import plan_to_first_cut
from onnxgpu.loader import load
from onnxgpu.plan.options import OPTIMISATIONS, Options, target_named
from onnxgpu.planner.lowering import formulas, liveness
from onnxgpu.planner.lowering.feed import Feed
from onnxgpu.planner.planner import Planner
from tests.support.disassembly import listing_of, parse
from tests.support.tiles import direct_convolutions, eager_folds, eager_splits, shuffled_tiles

PLANS = {"plain": {"disable": OPTIMISATIONS, "cuda_graph": False}, "optimised": {}, "general": {}}
TIERS_BY_TURNS = {
    "host": ("portable", "portable", "mma", "wgmma", "turing"),
    "cuda": ("wgmma", "wgmma", "mma", "turing", "portable"),
}


@dataclass(frozen=True)
class Failure:
    kind: str  # "mismatch", or the exception's name
    plan: str
    detail: str


@dataclass(frozen=True)
class Setting:
    device: str  # or an architecture, to plan and compile only
    tier: str
    tile_seed: int | None = None  # picks any tile that fits, as tuning may, instead of the likeliest
    starts_free: bool = False  # the optimised plan has symbols from its first run, as the plain one always has
    acts_large: bool = False  # does for a small graph what the planner does only for a very large one

    @classmethod
    def for_seed(cls, seed, device, tier=None):
        tiers = TIERS_BY_TURNS["host" if device == "host" else "cuda"]
        return cls(device, tier or tiers[seed % len(tiers)], seed if seed % 2 else None, seed % 7 < 3, seed % 11 > 8)

    @contextlib.contextmanager
    def applied(self):
        patches = []
        if self.device == "host":
            patches += [mock.patch.object(HostCompiler, "_FLAGS", (*HostCompiler._FLAGS, "-O0"))]
            patches += [backends.emulating("mma"), backends.emulating("turing")]
            patches += [backends.emulating("wgmma")] if self.tier == "wgmma" else []
        if self.acts_large:
            patches += [mock.patch.object(formulas, "MOST_FORMULA_PARTS", 3)]
            patches += [mock.patch.object(liveness, "MOST_REPLANNED_PRIMITIVES", 0)]
            patches += [mock.patch.multiple(tiling, LONG_ROW=0, LONG_COLUMN=0, SHORT_ROW=1)]
        if self.acts_large and self.tile_seed is not None:
            patches += [mock.patch.multiple(shared_rows, LONG_COLUMN=0, MOST_UNSPLIT_TURNS=0, MOST_TURNS=1, THREADS=32)]
            patches += [mock.patch.object(tiling, "THREADS", 32)]
            patches += [mock.patch.multiple(held, MOST_THREADS=32, MOST_TURNS=self.tile_seed % 2 * 4, CLUSTER_COST=0)]
        patches.append(eager_folds())
        if self.tile_seed is not None:
            patches += [
                shuffled_tiles(self.tile_seed),
                mock.patch.object(decode, "MOST_UNSPLIT_BYTES", 0),
                eager_splits(),
            ]
        if self.tile_seed is not None and self.tile_seed % 4 == 1:
            patches += [direct_convolutions(random.Random(self.tile_seed).choice)]
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(patch)
            yield


def first_failure(oracle, setting, plans=tuple(PLANS)):
    references = dict(oracle.references)
    for plan in plans:
        try:
            with setting.applied(), mock.patch.object(Planner, "is_general", plan == "general"):
                if setting.device.startswith("sm_"):
                    _compile(oracle, setting, PLANS[plan].get("disable", ()))
                    continue
                runs = _run(oracle, setting, plan)
        except Exception as error:  # a crash is a finding too
            return Failure(type(error).__name__, plan, "".join(traceback.format_exception(error, limit=-4))[-3000:])
        if mismatch := oracle.mismatch(runs, references):
            return Failure("mismatch", plan, mismatch)
        references[f"the {plan} plan"] = dict(runs)
    return None


def _run(oracle, setting, plan):
    """Each run's number and outputs. The optimised plan then goes back to earlier sizes, with arrays on the device."""
    sample, options = oracle.sample, {"device": setting.device, "tier": setting.tier, **PLANS[plan]}
    dynamic = list(sample.free_shapes) if setting.starts_free or plan != "optimised" else ()
    with Session(oracle.model, precision=sample.precision, dynamic=dynamic, **options) as session:
        runs = [(run, session.run(None, feeds)) for run, feeds in enumerate(oracle.feeds)]
        for run in range(len(runs) - 1)[::-1] if plan == "optimised" else ():
            feeds = {name: session.to_device(array) for name, array in oracle.feeds[run].items()}
            runs.append((run, list(map(np.asarray, session.run(None, feeds)))))
        runs += _with_donations(session, sample, runs[0][1]) if plan == "optimised" else []
    return [(run, dict(zip(sample.outputs, outputs, strict=True))) for run, outputs in runs]


def _with_donations(session, sample, outputs):
    """Returns the first run again, with outputs bound to the arrays of inputs like them, if there are any such."""
    feeds, targets = dict(sample.feeds[0]), {}
    # A donated cache keeps its dead entries, which are zeros in an output of its own.
    for node in (x for x in sample.live_nodes if x.op_type == "GroupQueryAttention"):
        last = feeds[node.input[5]][:, None, None, None]
        feeds |= {x: np.where(np.arange(feeds[x].shape[2])[:, None] > last, 0, feeds[x]) for x in node.input[3:5]}
    for name, output in zip(sample.outputs, outputs, strict=True):
        alike = (
            x
            for x, y in feeds.items()
            if isinstance(y, np.ndarray) and (y.dtype, y.shape) == (output.dtype, output.shape)
        )
        if (donor := next(alike, None)) is not None:
            targets[name] = feeds[donor] = session.to_device(feeds[donor])
    return [(0, session.bind(feeds, targets).read())] if targets else []


def _compile(oracle, setting, disabled):
    feeds = {name: Feed.describe(value) for name, value in oracle.feeds[0].items()}
    options = Options(target_named(setting.device), oracle.sample.precision, setting.tier, frozenset(disabled))
    segment, _ = plan_to_first_cut(load(oracle.model).graph, feeds, options)
    sources = {x.kernel.source for x in (*segment.prologue, *segment.launches)}
    binaries = Nvrtc(options.target.arch).binaries(sources)
    for binary in (binary for source, binary in binaries.items() if "wgmma" in source):
        early = [at for code in parse(listing_of(binary)) for at in hazards([x for _, x in code])]
        assert not early, f"by nvdisasm, instructions {early} touch registers that a wgmma still owns"
