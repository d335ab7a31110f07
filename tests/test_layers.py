"""Imports follow the table of layers in docs/architecture.md."""

import ast
import os
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "onnxgpu"
TABLE = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
ROWS = re.findall(r"^\| (`.*?) \|", TABLE, re.MULTILINE)
LAYERS = {name: number for number, row in enumerate(ROWS) for name in re.findall("`(.*?)`", row)}
MODULES = {
    Path(folder, name).relative_to(PACKAGE).with_suffix("").as_posix()
    for folder, _, names in os.walk(PACKAGE, followlinks=True)
    for name in names
    if name.endswith(".py")
}


def layer_of(module):
    return LAYERS[module if module in LAYERS else module.partition("/")[0] + "/"]


def imported(tree):
    """Dotted names, but for those that only annotations use."""
    for child in ast.iter_child_nodes(tree):
        if isinstance(child, ast.ImportFrom):
            assert not child.level, "imports are absolute"
            yield from (f"{child.module}.{alias.name}" for alias in child.names)
        elif isinstance(child, ast.Import):
            yield from (alias.name for alias in child.names)
        elif not (isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"):
            yield from imported(child)


def upward_imports(module, source):
    for package, *parts in (name.split(".") for name in imported(ast.parse(source))):
        paths = ["/".join([*parts[:end], *rest]) for end in range(len(parts), -1, -1) for rest in ([], ["__init__"])]
        if package == "onnxgpu" and layer_of(target := next(x for x in paths if x in MODULES)) > layer_of(module):
            yield f"{module} imports {target}"


def test_no_module_imports_from_a_later_layer():
    assert [x for name in sorted(MODULES) for x in upward_imports(name, (PACKAGE / f"{name}.py").read_text())] == []


def test_every_layer_exists():
    assert all(any(module == name or module.startswith(name) for module in MODULES) for name in LAYERS)


def test_an_upward_import_is_found_even_inside_a_function():
    source = "from onnxgpu.ir import expr\ndef late():\n    from onnxgpu.runtime import driver\n    import onnxgpu"
    assert list(upward_imports("planner/fuse", source)) == [
        "planner/fuse imports runtime/driver",
        "planner/fuse imports __init__",
    ]
