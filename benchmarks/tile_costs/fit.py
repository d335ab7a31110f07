"""Fits the cost model's constants to measured times, and scores a set of constants by the tiles that it picks."""

import dataclasses
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from benchmarks.tile_costs.data import Timing
from onnxgpu.codegen.backends.wgmma.gemm_costs import Costs, costs_for, estimate

Vector = NDArray[np.float64]

# Only the order of a layer's tiles matters, so this share of an error that all of them have in common is forgiven.
FORGIVEN_SHARE = 0.8
PULL_TO_START = 0.02  # on each constant's logarithm, which holds those that the data says little about


@dataclass(frozen=True)
class Layer:
    """The times of all tiles on one layer."""

    timings: Sequence[Timing]
    multiprocessors: int

    @property
    def measured(self) -> Vector:
        """What each tile adds to its network's time."""
        return np.array([x.microseconds + x.delay for x in self.timings])

    @property
    def shipped(self) -> Costs:
        return costs_for(self.timings[0].workload)

    def estimated(self, costs: Costs) -> Vector:
        return np.array([estimate(x.tile, x.workload, self.multiprocessors, costs) for x in self.timings])

    def picked(self, costs: Costs) -> int:
        return int(self.estimated(costs).argmin())


def layers_of(timings: Sequence[Timing], multiprocessors: int) -> list[Layer]:
    groups = itertools.groupby(timings, lambda x: (x.network, x.layer))
    return [Layer(list(group), multiprocessors) for _, group in groups]


def by_kind(layers: Sequence[Layer]) -> dict[str, list[Layer]]:
    """Returns the short products and the others, which have a set of constants each."""
    kinds: dict[str, list[Layer]] = {}
    for layer in layers:
        kinds.setdefault("Short products" if layer.timings[0].workload.is_short else "Other products", []).append(layer)
    return kinds


def regret(layers: Sequence[Layer], costs: Costs) -> float:
    """Returns the time of the tiles that these constants pick over that of the best ones, summed over all launches."""
    picked = sum(x.timings[0].repeats * x.measured[x.picked(costs)] for x in layers)
    return float(picked / sum(x.timings[0].repeats * x.measured.min() for x in layers))


def _errors(layer: Layer, costs: Costs) -> Vector:
    """Returns the errors in the logarithms of the times, weighted towards the tiles that are nearly the best."""
    measured = layer.measured
    errors, weights = np.log(layer.estimated(costs) / measured), (measured.min() / measured) ** 2
    return np.asarray((errors - FORGIVEN_SHARE * np.average(errors, weights=weights**2)) * weights)


def fit(layers: Sequence[Layer], iterations: int = 20) -> Costs:
    """Returns the least-squares constants for layers of one kind, by Levenberg-Marquardt on their logarithms."""
    origin = np.log(dataclasses.astuple(layers[0].shipped))

    def residuals(logs: Vector) -> Vector:
        costs = Costs(*np.exp(logs).tolist())
        return np.concatenate([*(_errors(layer, costs) for layer in layers), PULL_TO_START * (logs - origin)])

    logs, current, damping, identity = origin, residuals(origin), 1e-2, np.eye(len(origin))
    for _ in range(iterations):
        jacobian = np.stack([(residuals(logs + 1e-5 * axis) - current) / 1e-5 for axis in identity], axis=1)
        while damping < 1e6:
            step = np.linalg.solve(jacobian.T @ jacobian + damping * identity, -jacobian.T @ current).clip(-1, 1)
            if np.linalg.norm(trial := residuals(logs + step)) < np.linalg.norm(current):
                logs, current, damping = logs + step, trial, damping / 4
                break
            damping *= 4
    return Costs(*(float(f"{x:.3g}") for x in np.exp(logs)))


def report(layers: Sequence[Layer], refitted: Costs, by_layer: bool) -> str:
    """Returns both sets of constants, and their regrets for each network and, if asked, each layer."""
    shipped = layers[0].shipped

    def regrets(name: str, some: Sequence[Layer]) -> str:
        return f"{name:<44}{regret(some, shipped):>10.3f}{regret(some, refitted):>10.3f}"

    lines = [f"{'Constant':<44}{'shipped':>10}{'refitted':>10}"]
    lines += [f"{name:<44}{value:>10.3g}{getattr(refitted, name):>10.3g}" for name, value in vars(shipped).items()]
    lines += ["", "Time of the picked tiles over that of the best"]
    for network, group in itertools.groupby(layers, lambda x: x.timings[0].network):
        lines.append(regrets(network, own := list(group)))
        for layer in own if by_layer else ():
            first, work = layer.timings[0], layer.timings[0].workload
            shape = f"{work.rows}x{work.columns}, {work.steps} steps"
            lines.append(regrets(f"  launch {first.layer}: {shape}", [layer]))
    means = (np.mean([regret([layer], costs) for layer in layers]) for costs in (shipped, refitted))
    lines += [f"{'mean of the layers':<44}" + "".join(f"{x:>10.3f}" for x in means), regrets("all, by time", layers)]
    return "\n".join(lines)
