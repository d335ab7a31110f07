"""The option --plugin, which takes effect as it is parsed."""

import contextlib
import sys

import click

from onnxgpu import plugins


def _load(context: click.Context, parameter: click.Parameter, paths: tuple[str, ...]) -> None:
    with contextlib.redirect_stdout(sys.stderr):  # what a plugin prints must not spoil --json
        for path in paths:
            plugins.load_file(path)


plugin_option = click.option(
    "--plugin",
    multiple=True,
    expose_value=False,
    callback=_load,
    metavar="FILE.py",
    help="Run a Python file that registers custom operators.",
)
