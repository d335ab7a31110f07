"""Exports one cell from PyTorch, with two inputs, their float64 results and PyTorch's own errors."""

from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray

from models.architectures import Inputs, allow_tf32, build_inputs, build_model, with_floats_as
from models.cells import SAMPLES, Cell, Sample, relative_error, save_samples

OPSET = 20


def write_onnx(model: torch.nn.Module, inputs: Inputs, path: Path) -> None:
    """Exports from the CPU, so that the graph is the same on a machine with a GPU and on one without."""
    torch.onnx.export(
        model.cpu(),
        tuple(value.cpu() for value in inputs.values()),
        str(path),
        input_names=list(inputs),
        output_names=["output"],
        opset_version=OPSET,
        dynamo=True,
        external_data=True,
        verbose=False,
    )


def export_cell(cell: Cell, folder: Path, threads: int) -> None:
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = build_model(cell, device)
    all_inputs = [build_inputs(cell, device, sample) for sample in range(SAMPLES)]
    write_onnx(model, all_inputs[0], cell.model_path(folder))
    model.to(device)

    modes = [mode for mode in cell.modes if mode != "tf32" or device == "cuda"]
    own_results = [{mode: _evaluate(model, inputs, mode) for mode in modes} for inputs in all_inputs]
    model = model.double()  # from the rounded weights; the export rounds them again where it folds a batch norm
    samples = []
    for inputs, results in zip(all_inputs, own_results, strict=True):
        expected = _evaluate(model, with_floats_as(torch.float64, inputs), "fp64")
        errors = {mode: relative_error(result, expected) for mode, result in results.items()}
        samples.append(Sample({name: value.cpu().numpy() for name, value in inputs.items()}, expected, errors))
    save_samples(cell.samples_path(folder), samples)


def _evaluate(model: torch.nn.Module, inputs: Inputs, mode: str) -> NDArray[Any]:
    allow_tf32(mode == "tf32")
    result: NDArray[Any] = model(*inputs.values()).cpu().numpy()
    return result
