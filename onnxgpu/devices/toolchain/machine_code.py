"""Decodes as much of an sm_90 cubin as it takes to follow its branches and its registers.

NVIDIA publishes no encoding. The fields are those that nvdisasm shows, and tests compare the two. An instruction that
is not in the tables here counts as touching every register.
"""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

_INSTRUCTION_BYTES = 16
_IS_EXECUTABLE = 4  # among a section's flags
_ALWAYS = 7  # the predicate that is always true
_NO_SCOREBOARD = 7
_ZERO_REGISTER = 255
EVERY_REGISTER = frozenset(range(_ZERO_REGISTER))

# An opcode is bits 0 to 8. Bits 9 to 11 are the form, which says which sources are not registers.
_BRA, _CALL, _RET, _EXIT, _BPT, _WARPGROUP = 0x147, 0x144, 0x150, 0x14D, 0x15C, 0x1C5
_HGMMA, _IGMMA, _BGMMA, _QGMMA = _WGMMAS = range(0x1F0, 0x1F4)
_ALL_REGISTERS, _LAST_IS_NO_REGISTER = 1, (2, 3, 7)

# The bytes of an instruction that can name its result and its three sources.
_D, _A, _B, _C = 2, 3, 4, 8

# How many registers in a row the result and each source take, by opcode.
_ARITHMETIC = {
    # IADD3, LEA, LOP3, VABSDIFF, VABSDIFF4, PRMT, SHF, FFMA, IMAD, IDP, HFMA2 on either unit
    **dict.fromkeys((0x10, 0x11, 0x12, 0x14, 0x15, 0x16, 0x19, 0x23, 0x24, 0x26, 0x31, 0x35), (1, 1, 1, 1)),
    **dict.fromkeys((0x39, 0x3E, 0x43, 0x46), (1, 1, 1, 1)),  # I2IP, F2FP, F2IP, VIADDMNMX
    # P2R, SEL, FSEL, FMNMX, FSET, SGXT, BMSK, FMUL, FADD, HADD2, HMUL2, HSET2
    **dict.fromkeys((0x03, 0x07, 0x08, 0x09, 0x0A, 0x1A, 0x1B, 0x20, 0x21, 0x30, 0x32, 0x33), (1, 1, 1, 0)),
    **dict.fromkeys((0x36, 0x40, 0x48), (1, 1, 1, 0)),  # VIADD, HMNMX2, VIMNMX
    **dict.fromkeys((0x04, 0x0B, 0x0C, 0x34, 0x102), (0, 1, 1, 0)),  # R2P, FSETP, ISETP, HSETP2, FCHK
    # MOV, IABS, I2I, I2FP, FLO, BREV, F2F, F2I, I2F, FRND, MUFU, POPC
    **dict.fromkeys((0x02, 0x13, 0x38, 0x45, 0x100, 0x101, *range(0x104, 0x10A)), (1, 0, 1, 0)),
    0x1D: (0, 0, 1, 0),  # PLOP3 on the sign of one register
    0x1E: (0, 0, 1, 1),  # of two
    0x1F: (0, 1, 1, 1),  # of three
    0x25: (2, 1, 1, 2),  # IMAD.WIDE
    0x27: (1, 1, 1, 2),  # IMAD.HI
    0x28: (2, 2, 2, 0),  # DMUL
    0x2A: (0, 2, 2, 0),  # DSETP
    0x2B: (2, 2, 2, 2),  # DFMA
}
_WIDE_CONVERSIONS = range(0x110, 0x114)  # F2F, F2I, I2F and FRND, from or to 64 bits

_WITHOUT_REGISTERS = {
    *(0x1C, 0x2D, 0x2E, 0x2F, 0x118, 0x11A, 0x11B),  # PLOP3, PREEXIT, ACQBULK, ELECT, NOP, DEPBAR, ENDCOLLECTIVE
    *(0x141, 0x142, 0x145, 0x146),  # BSYNC, BREAK, BSSY and YIELD, after which a thread goes on in order
    *(0x192, 0x1AB, 0x1AF, 0x1B7, 0x1C6, 0x1C7),  # MEMBAR, ERRBAR, LDGDEPBAR, UTMACMDFLUSH, FENCE, UCGABAR
    0x1C8,  # USETMAXREG
    # On uniform registers: UMOV, VOTEU, USEL, UISETP, UIADD3, ULEA, ULOP3, UPRMT, UIADD3.64, USHF, UIMAD, ULDC, S2UR
    *(0x82, 0x86, 0x87, 0x8C, 0x90, 0x91, 0x92, 0x96, 0x97, 0x99, 0xA4, 0xA5, 0xB9, 0x1C3),
    *(0x83, 0x84, 0x9A, 0x9B, 0x9C, 0xBD, 0xBE, 0xBF),  # UP2UR, UR2UP, USGXT, UBMSK, UPLOP3, UFLO, UBREV, UPOPC
    *(0x1B2, 0x1B4, 0x1B5, 0x1B6, 0x1B8, 0x1B9, 0x1BA, 0x1BC),  # SYNCS.EXCH, and the TMA's copies and prefetches
}


class Instruction(NamedTuple):
    """What one instruction does to the flow of control and to registers. Positions count instructions."""

    successors: tuple[int, ...]
    touched: frozenset[int] = frozenset()  # the registers that it reads or writes
    owned: frozenset[int] = frozenset()  # by a wgmma, until the wait for its group
    commits: bool = False  # a group of wgmmas
    leaves_pending: int | None = None  # if it is a wait: how many of the newest groups
    callee: int | None = None  # which returns to the successor
    returns: bool = False


class _Word(int):
    """The 128 bits of an instruction."""

    def bits(self, lowest: int, count: int = 1) -> int:
        return self >> lowest & (1 << count) - 1

    def registers(self, counts: dict[int, int]) -> frozenset[int]:
        """Returns the registers of some operands, given how many each takes by the byte that names its first."""
        firsts = {field: self.bits(8 * field, 8) for field in counts}
        return EVERY_REGISTER.intersection(x + i for field, x in firsts.items() for i in range(counts[field]))


def functions(cubin: bytes) -> list[bytes]:
    """Returns the code of each kernel, which holds the subroutines that it calls."""
    (table,), (sections,) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<H", cubin, 0x3C)
    headers = [struct.unpack_from("<8xQ8xQQ", cubin, table + 64 * number) for number in range(sections)]
    return [cubin[start : start + size] for flags, start, size in headers if flags & _IS_EXECUTABLE]


def has_wgmma(code: bytes) -> bool:
    lows, highs = code[::_INSTRUCTION_BYTES], code[1::_INSTRUCTION_BYTES]
    return any((highs[x.start()] & 1) << 8 | lows[x.start()] in _WGMMAS for x in re.finditer(b"[\xf0-\xff]", lows))


def decode(code: bytes) -> list[Instruction]:
    starts = range(0, len(code), _INSTRUCTION_BYTES)
    words = (_Word.from_bytes(code[at : at + _INSTRUCTION_BYTES], "little") for at in starts)
    return [_instruction(word, following) for following, word in enumerate(words, 1)]


def _instruction(word: _Word, following: int) -> Instruction:
    opcode, form, is_unconditional = word.bits(0, 9), word.bits(9, 3), word.bits(12, 4) == _ALWAYS
    if opcode in (_BRA, _CALL, _RET, _EXIT, _BPT) and form == 4:
        return _jump(word, opcode, following)
    if opcode in _WGMMAS:
        commits = is_unconditional and word.bits(84, 3) != _NO_SCOREBOARD
        return Instruction((following,), owned=_wgmma_registers(word, opcode, form), commits=commits)
    if opcode == _WARPGROUP:
        return Instruction((following,), leaves_pending=word.bits(72, 3) if is_unconditional & word.bits(47) else None)
    counts = _operands(word, opcode, form)
    return Instruction((following,), EVERY_REGISTER if counts is None else word.registers(counts))


def _jump(word: _Word, opcode: int, following: int) -> Instruction:
    is_certain = word.bits(12, 4) == _ALWAYS and (opcode == _BPT or word.bits(87, 4) == _ALWAYS)
    target = following + ((word.bits(34, 47) - (word.bits(81) << 47)) << 8 | word.bits(16, 8)) // 4
    if opcode == _CALL:
        return Instruction((following,), callee=target)
    if opcode == _BRA:  # bits 32 and 33 add a condition on whether the warp has diverged
        return Instruction((target,) if is_certain and not word.bits(32, 2) else (target, following))
    touched = word.registers({_A: 2} if opcode == _RET else {})
    return Instruction(() if is_certain else (following,), touched, returns=opcode == _RET)


def _wgmma_registers(word: _Word, opcode: int, form: int) -> frozenset[int]:
    if opcode in (_HGMMA, _QGMMA):
        sums = (word.bits(53, 5) + 1) * (4 if word.bits(75) else 2)  # eight columns of float32, or of float16
    else:  # the shapes are numbered 8, 16, 24, 32, 48, 64, ... columns, and for IGMMA each has three depths
        number = word.bits(53, 6) // 3 if opcode == _IGMMA else word.bits(53, 5)
        sums = 4 * max(number + 1, 2 * number - 2)
    # A sparse wgmma also reads a register that says where the left operand's zeros are.
    sparsity = {5: 1} if word.bits(73) else {}
    return word.registers({_D: sums, _C: sums, _A: 0 if form == 4 else 4, **sparsity})


def _operands(word: _Word, opcode: int, form: int) -> dict[int, int] | None:
    """Returns how many registers each field names, or None if the instruction is unknown."""
    has_b = form == _ALL_REGISTERS
    if opcode in _WITHOUT_REGISTERS:
        return {}
    if opcode in _ARITHMETIC:
        d, a, b, c = _ARITHMETIC[opcode]
        # Where the last of three sources is a constant, the second moves into its field.
        return {_D: d, _A: a, _B: b * has_b, _C: b if c and form in _LAST_IS_NO_REGISTER else c}
    if opcode in _WIDE_CONVERSIONS:
        return {_D: 1 + (word.bits(75, 2) == 3), _B: (1 + (word.bits(84, 2) == 3)) * has_b}
    data = {5: 2, 6: 4, 7: 4}.get(word.bits(73, 3), 1)  # of a load or a store
    match opcode:
        case 0x05:  # CS2R
            return {_D: 1 + word.bits(80)}
        case 0x06 | 0x119 | 0x11C:  # VOTE, S2R, B2R
            return {_D: 1}
        case 0x29:  # DADD
            return {_D: 2, _A: 2, _C: 2 * has_b}
        case 0x3B:  # LDSM
            return {_D: 1 << word.bits(72, 2), _A: 1}
        case 0x44:  # STSM
            return {_A: 1, _B: 1 << word.bits(72, 2)}
        case 0xCA | 0x1B0 | 0x1C4:  # R2UR, ARRIVES, REDUX
            return {_A: 1}
        case 0x11D:  # BAR
            return {_B: form != 5}
        case 0x148:  # WARPSYNC
            return {_A: has_b}
        case 0x15D:  # NANOSLEEP
            return {_B: has_b}
        case 0x180 | 0x181:  # LD, LDG
            return {_D: data, _A: 2}
        case 0x182 | 0x183 | 0x184:  # LDC, LDL, LDS
            return {_D: data, _A: 1}
        case 0x185 | 0x186 | 0x1BD:  # ST, STG, STAS
            return {_A: 2, _B: data}
        case 0x187 | 0x188:  # STL, STS
            return {_A: 1, _B: data}
        case 0x189:  # SHFL
            return {_D: 1, _A: 1, _B: form in (1, 2), _C: form in (1, 4)}
        case 0x18A | 0x18E | 0x1A8 | 0x1A9 if word.bits(73, 3) < 4:  # ATOM, REDG, ATOMG and its CAS, up to 64 bits
            data = 1 + word.bits(74)
            return {_D: data * (opcode != 0x18E), _A: 2, _B: data, _C: data * (opcode == 0x1A9)}
        case 0x18C | 0x18D if word.bits(73, 3) < 4:  # ATOMS and its CAS
            data = 1 + word.bits(74)
            return {_D: data, _A: 1, _B: data, _C: data * (opcode == 0x18D)}
        case 0x18F:  # CCTL
            return {_A: 2}
        case 0x1A7:  # SYNCS on an mbarrier: a wait, or an arrival that returns its state
            return {_D: 2 * (form == 4), _A: 1, _B: 1}
        case 0x1AE:  # LDGSTS, whose first field is its address in shared memory
            return {_D: 1, _A: 2}
    return None
