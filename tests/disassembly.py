"""Reads a cubin's machine code for uses of registers that a wgmma still owns, which ptxas has been seen to produce."""

import os
import re
import shutil
import subprocess
import sys
import tempfile
from typing import NamedTuple

_LINE = re.compile(r"^\s*(?:(\.L\w+):|/\*\w+\*/\s+(@\S+\s+)?([\w.]+)\s*(.*?)\s*;)", re.MULTILINE)
_REGISTER = re.compile(r"\bR(\d+)")
_ENDS = ("BRA", "EXIT", "RET", "BPT")


class _Instruction(NamedTuple):
    is_conditional: bool
    name: str
    operands: str


def disassembler():
    """nvdisasm from its pip package or from a toolkit, or None."""
    folders = [*(f"{folder}/nvidia/cu13/bin" for folder in sys.path), *os.get_exec_path(), "/usr/local/cuda/bin"]
    return shutil.which("nvdisasm", path=os.pathsep.join(folders))


def disassemble(cubin):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        return subprocess.check_output([disassembler(), "--print-code", "--no-dataflow", file.name], text=True)


def _parse(listing):
    instructions, labels = [], {}
    for label, predicate, name, operands in _LINE.findall(listing):
        if label:
            labels[label] = len(instructions)
        else:
            is_conditional = bool(predicate) or name.startswith("BRA.DIV") or bool(re.match(r"!?U?P\d", operands))
            instructions.append(_Instruction(is_conditional, name, operands))
    return instructions, labels


def _owned_by(product):
    """Its sums, and its left operand if that is in registers."""
    sums, left = re.match(r"R(\d+|Z), (?:R(\d+),)?", product.operands).groups()
    count = int(re.search(r"64x(\d+)x", product.name)[1]) // 2
    owned = set() if sums == "Z" else set(range(int(sums), int(sums) + count))
    return owned | set(range(int(left), int(left) + 4) if left else ())


def _touched_by(instruction):
    """Wide operands are aligned, as a product's registers are, so the first of their registers tells enough."""
    return set(map(int, _REGISTER.findall(instruction.operands)))


def hazards(listing):
    """The instructions that, on some path, touch a product's registers before the wait that releases them."""
    instructions, labels = _parse(listing)
    start = (0, frozenset(), ())  # the position, the registers of the open group, and those of the committed ones
    waiting, seen, found = [start], {start}, set()
    while waiting:
        at, opened, committed = waiting.pop()
        instruction = instructions[at]
        if "GMMA" in instruction.name:
            opened |= _owned_by(instruction)
            if "gsb0" in instruction.operands:
                opened, committed = frozenset(), (*committed, opened)[-8:]
        elif instruction.name.startswith("WARPGROUP.DEPBAR"):
            pending = int(instruction.operands.split()[-1], 16)
            committed = committed[-pending:] if pending else ()
        elif _touched_by(instruction) & opened.union(*committed):
            found.add(at)
        is_jump = instruction.name.startswith(("BRA", "CALL"))
        following = [labels[x] for x in re.findall(r"\.L\w+", instruction.operands)] if is_jump else []
        if instruction.is_conditional or instruction.name.split(".")[0] not in _ENDS:
            following.append(at + 1)
        states = {(x, opened, committed) for x in following if x < len(instructions)} - seen
        seen |= states
        waiting += states
    return [f"{instructions[at].name} {instructions[at].operands}" for at in sorted(found)]
