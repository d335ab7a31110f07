"""onnxgpu inspect"""

import dataclasses
from collections import Counter
from pathlib import Path
from typing import Any

import click

from onnxgpu import inspection, units
from onnxgpu.cli import text
from onnxgpu.cli.launches import print_heading, print_indented, print_nodes, print_nodes_without_launch
from onnxgpu.cli.options import comma_lists, input_options, json_option, left_to_default, model_argument, tier_option
from onnxgpu.cli.plugin import plugin_files
from onnxgpu.cli.saved import manifest_fields
from onnxgpu.cli.terminal import notice, print_fields, print_json, print_line, print_table
from onnxgpu.errors import ModelError, UnsupportedError
from onnxgpu.feeds import FeedRequest, Feeds, assemble
from onnxgpu.feeds.check import format_shape
from onnxgpu.inspection import Inspection, Obstacle, PlanReport
from onnxgpu.inspection.report import Declared
from onnxgpu.loader import Model, load
from onnxgpu.plan.options import OPTIMISATIONS, PRECISIONS
from onnxgpu.profiling.summary import count_fates

_FEW = 3  # names shown for one obstacle
_INDENT = 5


@click.command(
    epilog="""\b
Examples:
  onnxgpu inspect model.onnx
  onnxgpu inspect model.onnx --plan --dim batch=32
  onnxgpu inspect model.onnx --plan --arch sm_86 --precision fp16
  onnxgpu inspect model.onnx --dump kernels"""
)
@model_argument
@click.option("--plan", "shows_plan", is_flag=True, help="Show launches, memory and optimisations that do not apply.")
@click.option("--all", "shows_all", is_flag=True, help="Name every node, where lists would be cut short.")
@click.option(
    "--dump", type=click.Path(path_type=Path, file_okay=False), metavar="DIR", help="Write the kernels' source here."
)
@click.option("--arch", metavar="sm_NN|host", help="The target to plan for: sm_90a, or a bundle's own.")
@click.option(
    "--precision",
    type=click.Choice(PRECISIONS),
    help="The arithmetic of float32 matrix products: tf32, or a bundle's own.",
)
@tier_option
@click.option(
    "--disable",
    multiple=True,
    callback=comma_lists,
    metavar="LIST",
    help=f"Optimisations to turn off: {','.join(OPTIMISATIONS)}.",
)
@input_options
@json_option
def inspect(
    model_path: str,
    shows_plan: bool,
    shows_all: bool,
    dump: Path | None,
    disable: tuple[str, ...],
    request: FeedRequest,
    as_json: bool,
    **target: Any,
) -> None:
    """Describe MODEL and list all in it that is unsupported. Needs no GPU and no compiler.

    The exit code is 3 if anything is unsupported.
    """
    model = load(model_path)
    if not left_to_default("disable"):
        target["disable"] = disable
    is_asked = shows_plan or dump or not all(left_to_default(field.name) for field in dataclasses.fields(request))
    feeds = assemble(model.graph, request, notice) if is_asked else None
    result = _inspect(model, feeds, target)
    saved = []
    if dump and feeds and result.plan:
        saved = inspection.dump_kernels(result.plan, dump, (*model.files, *feeds.paths, *plugin_files()))
    if as_json:
        document = dataclasses.asdict(dataclasses.replace(result, plan=result.plan if shows_plan else None))
        if document["plan"]:
            del document["plan"]["sources"]
        print_json(document | {"saved": list(map(str, saved))})
    else:
        _print_model(result)
        _print_support(result, shows_all)
        if shows_plan and result.plan:
            _print_plan(result.plan, shows_all)
        if saved:
            print_line()
            print_fields({"Saved": f"{text.count(len(saved), 'kernel')} and the headers in {dump}"})
    if (shows_plan or dump) and result.plan is None:
        notice("there is no plan, because the model cannot run as it is")
    if result.unsupported:
        is_invalid = any(obstacle.kind == "invalid" for obstacle in result.unsupported)
        click.get_current_context().exit((ModelError if is_invalid else UnsupportedError).exit_code)


def _inspect(model: Model, feeds: Feeds | None, target: dict[str, Any]) -> Inspection:
    if feeds is None:
        return inspection.inspect(model, **target)
    with feeds.blaming_default_sizes():
        return inspection.inspect(model, feeds.values, **target)


def _print_model(result: Inspection) -> None:
    weights = [f"{units.amount(x.elements)} {x.type}" for x in result.weights]
    fields = {
        "Model": result.model or "",
        "Producer": result.producer or "not stated",
        "Opsets": ", ".join(f"{domain} {version}" for domain, version in result.opsets.items()),
        "Nodes": f"{sum(result.operators.values()):,}, of {text.count(len(result.operators), 'operator')}",
        "Weights": f"{units.byte_size(sum(x.nbytes for x in result.weights))}: {', '.join(weights)}"
        if weights
        else "none",
    }
    if result.inputs_with_defaults:
        fields["Defaults"] = f"{text.count(len(result.inputs_with_defaults), 'weight')} can also be given as input"
    if result.bundle:
        fields |= manifest_fields(result.bundle)
        fields["Bundle"] += "" if result.bundle_is_current else "; this release would rebuild it"
    print_fields(fields)
    for heading, values in (("Input", result.inputs), ("Output", result.outputs)):
        if values:
            print_line()
            print_table((heading, "Type", "Shape"), [(x.name, x.type, _shape(x)) for x in values])
    if result.operators:
        print_line()
        _print_counts(result.operators)


def _shape(value: Declared) -> str:
    return "not declared" if value.shape is None else format_shape(value.shape)


def _print_counts(counts: dict[str, int]) -> None:
    """In two columns, read downwards."""
    cells = [(name, f"{count:,}".rjust(5)) for name, count in counts.items()]
    half = -(-len(cells) // 2) if len(cells) > 8 else len(cells)
    rows = [(*left, *(cells[half + i] if half + i < len(cells) else ())) for i, left in enumerate(cells[:half])]
    print_table(("Operator", "Nodes") * (1 if half == len(cells) else 2), rows)


def _print_support(result: Inspection, in_full: bool) -> None:
    print_line()
    if result.host_nodes:
        print_line(f"On the host, in Python: {text.count(len(result.host_nodes), 'node')}")
        _print_names([f"{node.op_type} {node.name}" for node in result.host_nodes], 2, in_full)
        print_line()
    if result.unsupported:
        print_line(f"This model cannot run: {text.count(len(result.unsupported), 'obstacle')}.")
        for obstacle in result.unsupported:
            _print_obstacle(obstacle, in_full)
    elif result.why_no_plan:
        print_indented("Nothing unsupported was found, but it was not planned on made-up inputs:", 0)
        print_indented(result.why_no_plan, 2)
        print_indented("Free sizes are taken as 1 unless set with --input, --shape or --dim.", 0)
    else:
        print_line("Every operator, attribute and type is supported.")


def _print_obstacle(obstacle: Obstacle, in_full: bool) -> None:
    print_line()
    print_indented(f"{obstacle.operator}: {obstacle.reason}", 2)
    _print_names([f"at {name}" for name in obstacle.nodes], 4, in_full)


def _print_names(names: list[str], indent: int, in_full: bool) -> None:
    shown = names if in_full or len(names) <= _FEW + 1 else names[:_FEW]
    for name in shown:
        print_indented(name, indent)
    if len(shown) < len(names):
        print_indented(f"... and {len(names) - len(shown):,} more; --all shows them", indent)


def _print_plan(plan: PlanReport, in_full: bool) -> None:
    print_line()
    if plan.launches:
        print_heading(f"{'#':>4} Kernel, problem and nodes")
    for launch in plan.launches:
        grid = f"{text.count(launch.blocks, 'block')} of {launch.threads}"
        source = f"; {launch.source_file}" if in_full else ""
        print_indented(f"{launch.number:>4} {launch.kernel} {launch.detail}; {grid}{source}", 0, hanging=_INDENT + 2)
        print_nodes(launch.nodes, _INDENT, in_full=in_full)
    if plan.launches:
        print_line()
    print_fields(_plan_fields(plan))
    if plan.remarks:
        print_line()
        print_heading("Optimisations that do not apply")
        for remark in plan.remarks:
            print_indented(remark, 2)
    if in_full:
        print_nodes_without_launch(plan.nodes)


def _plan_fields(plan: PlanReport) -> dict[str, str]:
    memory, size = plan.memory, units.byte_size
    families = Counter(launch.kernel for launch in plan.launches).most_common()
    segments = "1, replayed as one graph"
    if plan.cut:
        segments = (
            f"the first ends because {plan.cut}. Planning stops at this cut, and these figures cover only what "
            "comes before it; onnxgpu profile runs the model and shows every segment"
        )
    return {
        "Target": f"{plan.arch}, {plan.tier} tier, {plan.precision}",
        "Sizes": ", ".join(f"{name} {format_shape(shape)}" for name, shape in plan.input_shapes.items()) or "no inputs",
        "Launches": f"{len(plan.launches):,}: {', '.join(f'{n:,} {name}' for name, n in families)}"
        if families
        else "none",
        "Kernels": f"{len(plan.sources):,} distinct, counting those that prepare the weights",
        "Segments": segments,
        "Nodes": count_fates(plan.nodes),
        "Weights": f"{size(memory.weights)} on the device",
        "Arena": f"{size(memory.arena)}; {size(memory.arena_without_reuse)} without reuse",
        "Buffers": f"{size(memory.inputs)} of inputs, {size(memory.outputs)} of {'results' if plan.cut else 'outputs'}",
    }
