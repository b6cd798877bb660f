"""torch's symbolic sizes, as polynomials in a region's own."""

from collections.abc import Iterable
from typing import Any

import sympy
import torch
from sympy import Expr
from torch.fx import Node
from torch.utils._sympy.value_ranges import bound_sympy

from inductor_ext.errors import Unsupported
from inductor_ext.fx.nodes import fake
from inductor_ext.region.candidate import hint
from inductor_ext.region.dtypes import dtype_of
from inductor_ext.region.index import Index, expand, size_symbol
from inductor_ext.region.notation import evaluate
from inductor_ext.region.region import Tensor
from schedules.units import VECTOR_BYTES

Size = int | torch.SymInt | Node


class Sizes:
    """Whatever is not a sum or a product, such as a symbol or `s3 // 2`, is passed whole at launch."""

    def __init__(self) -> None:
        self.passed: list[torch.SymInt] = []
        self._symbols: dict[Expr, Expr] = {}
        self._shapes: dict[Node, Index] = {}

    def __call__(self, size: Size) -> Expr:
        value = fake(size) if isinstance(size, Node) else size
        if isinstance(value, int):
            return sympy.Integer(value)
        if not isinstance(value, torch.SymInt):
            raise Unsupported(f"a {type(value).__name__} that is known only at run time is not supported")
        return expand(self._polynomial(value.node.expr, value.node.shape_env))

    def _polynomial(self, expr: Expr, shape_env: Any) -> Expr:
        if expr.is_Integer:
            return expr
        if expr.is_Add or expr.is_Mul or (expr.is_Pow and expr.exp.is_Integer and expr.exp > 0):
            return expr.func(*(self._polynomial(arg, shape_env) for arg in expr.args))
        if expr not in self._symbols:
            if not expr.is_integer or bound_sympy(expr, shape_env.var_to_range).lower < 0:
                raise Unsupported(f"the size {expr} may be negative")
            self._symbols[expr] = size_symbol(len(self.passed))
            self.passed.append(shape_env.create_symintnode(expr, hint=None))
        return self._symbols[expr]

    @property
    def symbols(self) -> list[Expr]:
        return list(self._symbols.values())

    def each(self, sizes: Iterable[Size]) -> Index:
        return tuple(self(size) for size in sizes)

    def shape(self, node: Node) -> Index:
        if node not in self._shapes:
            self._shapes[node] = self.each(fake(node).shape)
        return self._shapes[node]

    def hint(self, expr: Expr) -> int:
        return evaluate(expr, {size_symbol(i): hint(size) for i, size in enumerate(self.passed)})

    def tensor(self, node: Node) -> Tensor:
        value = fake(node)
        if value.layout != torch.strided or value.is_nested or value.is_neg():
            raise Unsupported("only plain strided tensors are supported")
        aligned = hint(value.storage_offset()) * value.element_size() % VECTOR_BYTES == 0
        return Tensor(dtype_of(value.dtype), self.shape(node), self.each(value.stride()), aligned)
