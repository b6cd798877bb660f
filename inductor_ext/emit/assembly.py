"""The few lines of PTX that Triton's language has no word for. The simulator knows each by its text."""

from typing import NamedTuple


class Assembly(NamedTuple):
    text: str
    constraints: str
    is_pure: bool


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
