"""What a bundle brings to a command: options and sizes that the user need not repeat, and lines for a report."""

import dataclasses
import json
import os
from typing import Any

from onnxgpu.bundle.archive import peek
from onnxgpu.bundle.manifest import Build, Manifest, Sample
from onnxgpu.cli import text
from onnxgpu.feeds import FeedRequest
from onnxgpu.feeds.check import format_shape

_MOST_SAMPLES_SHOWN = _MOST_INPUTS_SHOWN = 4


def manifest_among(arguments: dict[str, Any]) -> Manifest | None:
    """That of a command's model, if it has one model and that is a bundle. Loading it reports what is wrong with it."""
    path, *others = arguments.get("paths") or (arguments["model_path"],)
    if others or not os.path.isfile(path):  # a pipe can be read only once
        return None
    try:
        with open(path, "rb") as file:
            return peek(file)
    except OSError:
        return None


def with_sample(request: FeedRequest, sample: Sample) -> FeedRequest:
    """With the sample's sizes, and those of its values that the plans depend on."""
    shapes = tuple(f"{name}={'x'.join(map(str, shape))}" for name, shape in sample.shapes.items() if shape)
    literals = {
        name: values if sample.shapes.get(name) or not values else values[0] for name, values in sample.values.items()
    }
    inputs = tuple(f"{name}={json.dumps(literal)}" for name, literal in literals.items())
    return dataclasses.replace(request, shapes=shapes, inputs=inputs)


def manifest_fields(manifest: Manifest) -> dict[str, str]:
    options = manifest.options
    settings = [
        options.precision,
        *([f"tier {options.tier}"] if options.tier else []),
        *(["tuned"] if options.tune else []),
        *(f"no {name}" for name in options.disable),
        *([] if options.cuda_graph else ["no CUDA graph"]),
    ]
    samples = list(dict.fromkeys(map(_sizes, manifest.samples)))
    fields = {
        "Bundle": f"format {manifest.format}, by onnxgpu {manifest.version}; {', '.join(settings)}",
        "Samples": _first_few(samples, _MOST_SAMPLES_SHOWN, "; ") or "none",
    }
    return fields | {f"For {build.arch}": _contents(build) for build in manifest.builds}


def _sizes(sample: Sample) -> str:
    shapes = [f"{name} {format_shape(shape)}" for name, shape in sample.shapes.items()]
    return _first_few(shapes, _MOST_INPUTS_SHOWN, ", ") or "no tensors"


def _first_few(items: list[str], count: int, separator: str) -> str:
    return separator.join(items[:count] + [f"and {len(items) - count:,} more"] * (len(items) > count))


def _contents(build: Build) -> str:
    spans = " and ".join(f"{x.dimension} {x.low:,} to {x.high:,}" for x in build.spans)
    gaps = "".join(f"; not {gap}" for gap in build.gaps)
    return f"{text.count(build.plans, 'plan')}, {text.count(build.kernels, 'kernel')}{spans and f', for {spans}'}{gaps}"
