"""The script that measures the wgmma tiles and fits their cost model, and the shipped constants on its data."""

import dataclasses

import numpy as np
import pytest
from cuda.bindings import driver as bindings

from benchmarks.tile_costs import data, fit, measure, networks
from onnxgpu.codegen.backends.wgmma.gemm_costs import COSTS, SHORT_COSTS, Costs, estimate
from onnxgpu.devices.cuda import driver
from tests.custom.simulated_gpu import OK, SimulatedGpu

KINDS = [("Short products", SHORT_COSTS), ("Other products", COSTS)]


@pytest.fixture(scope="module")
def layers():
    return fit.layers_of(*data.read(data.COMMITTED))


@pytest.mark.parametrize(("kind", "shipped"), KINDS)
def test_the_fit_recovers_the_times_that_other_constants_give(layers, kind, shipped):
    factors = np.exp(np.random.default_rng(0).uniform(-0.7, 0.7, len(vars(COSTS))))
    truth = Costs(*(factors * dataclasses.astuple(shipped)))
    timings = [
        dataclasses.replace(x, microseconds=estimate(x.tile, x.workload, 132, truth), delay=0)
        for layer in fit.by_kind(layers)[kind][::12]
        for x in layer.timings
    ]
    synthetic = fit.layers_of(timings, 132)
    fitted = fit.fit(synthetic, iterations=6)

    def worst_error(costs):
        return max(abs(np.log(x.estimated(costs) / x.measured)).max() for x in synthetic)

    assert worst_error(fitted) < 0.05 < 0.25 < worst_error(shipped)
    assert fit.regret(synthetic, fitted) < 1.002


@pytest.mark.parametrize(("kind", "shipped"), KINDS)
def test_the_shipped_constants_pick_nearly_the_best_tiles(layers, kind, shipped):
    """A tile's time is one noisy sample, so the best of a layer's 30 looks a few percent better than it is."""
    assert {*networks.ZOO} < {x.timings[0].network for x in layers} <= {*networks.ZOO, *networks.OTHERS}
    own = fit.by_kind(layers)[kind]
    assert fit.regret(own, shipped) < 1.075
    assert fit.regret(own, dataclasses.replace(shipped, multiply=1e-3)) > 1.3


def test_every_network_can_be_built():
    assert {name.split(":")[0] for name in (*networks.ZOO, *networks.OTHERS)} == networks._BUILDERS.keys()


def test_measuring_reaches_the_tiles_that_the_committed_data_has(layers, monkeypatch, tmp_path):
    SimulatedGpu(monkeypatch)
    monkeypatch.setattr("onnxgpu.devices.cuda.tensor_maps.api", driver.api)
    driver.api().cuTensorMapEncodeTiled = lambda *_: (OK, bindings.CUtensorMap())
    name = "long_encoder:4:float16"
    data.start(path := tmp_path / "times.csv", "a simulated GPU, 132 multiprocessors")
    data.append(path, measure.time_network(name))
    timings, multiprocessors = data.read(path)
    committed = [x for layer in layers for x in layer.timings if x.network == name]
    assert {(x.workload, x.tile) for x in timings} >= {(x.workload, x.tile) for x in committed} != set()
    assert multiprocessors == 132
