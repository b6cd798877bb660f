"""The few lines of PTX that Triton's language has no word for. The simulator knows each by its text."""

import re
from typing import NamedTuple


class Assembly(NamedTuple):
    text: str
    constraints: str
    is_pure: bool
    pack: int = 1
    """How many elements one run of it takes."""

    def call(self, tl: str, operands: str, dtype: str) -> str:
        arguments = f'"{self.text}", "{self.constraints}", [{operands}], {dtype}'
        return f"{tl}.inline_asm_elementwise({arguments}, is_pure={self.is_pure}, pack={self.pack})"


MOVE = Assembly("mov.b32 $0, $1;", "=r,r", is_pure=True)
"""Triton waits for a wgmma whose result is used. ptxas drops this use, and keeps the wait."""

TRAP_IF_ZERO = Assembly(
    "{ .reg .pred p; setp.eq.b32 p, $1, 0; @p trap; mov.b32 $0, 0; }", "=r,r", is_pure=False
)
"""An assertion calls a function to print its message, and beside a call ptxas serialises every wgmma."""

PREFETCH = Assembly(
    "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; mov.b32 $0, 0; }",
    "=r,l,r",
    is_pure=False,
)
"""Where the mask is true, start the line at a pointer on its way to L2. It reads nothing into the thread."""

_SPREAD_BYTES = "prmt.b32 t0, $2, 0, 0x4140; prmt.b32 t1, $2, 0, 0x4342;"
_PICKED = re.compile(r"shr\.u32 t0, t0, (\d+); lop3\.b32 \$0, t0, 0x(\w{4})\2, 0x(\w{4})\3, 0x6a;")


def pick(shift: int, mask: int, flips: int, of_bytes: bool) -> Assembly:
    """`(x >> shift & mask) ^ flips` in 16 bits, for the two words or the four bytes of a register.

    The mask has to clear whatever the shift brings in from a neighbour.
    """
    constants = f"0x{mask:04x}{mask:04x}, 0x{flips:04x}{flips:04x}, 0x6a"
    steps = [f"shr.u32 t{i}, t{i}, {shift}; lop3.b32 ${i}, t{i}, {constants};" for i in range(1 + of_bytes)]
    start, constraints = (_SPREAD_BYTES, "=r,=r,r") if of_bytes else ("mov.b32 t0, $1;", "=r,r")
    text = f"{{ .reg .b32 t0, t1; {start} {' '.join(steps)} }}"
    return Assembly(text, constraints, is_pure=True, pack=2 * len(steps))


def picked(text: str) -> tuple[int, int, int] | None:
    """The shift, the mask and the flips, if `pick` made this text."""
    found = _PICKED.search(text)
    return (int(found[1]), int(found[2], 16), int(found[3], 16)) if found else None
