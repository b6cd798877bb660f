"""A kernel's text, with what the compiler and the launcher need to know beside it."""

from dataclasses import dataclass

from sympy import Expr


@dataclass(frozen=True)
class Parameter:
    name: str
    type: str
    """As in Triton's signatures: `*fp16`, `i32`."""
    aligned: bool = False
    """The promise to the compiler that this pointer is a multiple of 16."""


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    parameters: tuple[Parameter, ...]
    grid: Expr
    warps: int
    stages: int
    contracts: bool
    """Whether the compiler may fuse a multiplication with an addition."""
