"""A combiner's partial states, and how they merge within a thread and across threads."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from inductor_ext.ir.builder import Builder
from inductor_ext.ir.program import Shape, Type, Value
from inductor_ext.region.combiners import COMBINERS, identity_of
from inductor_ext.region.values import Reduce

Elements = tuple[tuple[Value, ...], Value | None]
"""A tile of each of a reduction's elements, and the mask of the lanes that count."""


@dataclass(frozen=True)
class Partial:
    """A combiner's state, with one partial result in each lane."""

    combiner: str
    fields: tuple[Value, ...]


def is_summarised(reduce: Reduce) -> bool:
    """Whether this is a costly combiner that is given elements, and not the states of an earlier launch."""
    return COMBINERS[reduce.combiner].summarise is not None and not reduce.merges_states


def flattened(partials: Sequence[Partial]) -> list[Value]:
    return [field for each in partials for field in each.fields]


def regrouped(values: Sequence[Value], like: Sequence[Partial]) -> list[Partial]:
    rest = iter(values)
    return [Partial(each.combiner, tuple(next(rest) for _ in each.fields)) for each in like]


def identity(builder: Builder, combiner: str, types: Sequence[Type]) -> Partial:
    numbers = identity_of(combiner, [type.dtype for type in types])
    fields = (
        builder.constant(combiner, type, type.dtype.literal(number))
        for type, number in zip(types, numbers, strict=True)
    )
    return Partial(combiner, tuple(fields))


def padded(
    builder: Builder, combiner: str, fields: Sequence[Value], valid: Value | None, shape: Shape
) -> Partial:
    """Lanes past the end take the identity, after the prologue, which may turn zero into anything."""
    if valid:
        blank = identity(builder, combiner, [Type(field.type.dtype) for field in fields])
        fields = [builder.apply("where", valid, *pair) for pair in zip(fields, blank.fields, strict=True)]
    return Partial(combiner, tuple(builder.broadcast(field, shape) for field in fields))


def merged(builder: Builder, partials: Sequence[Partial]) -> Partial:
    """Lane by lane, so within each thread."""
    combiner = partials[0].combiner
    merge = functools.partial(COMBINERS[combiner].merge, builder.apply)
    return Partial(combiner, tuple(functools.reduce(merge, (each.fields for each in partials))))


def reduce(builder: Builder, partials: Sequence[Partial], *dims: int) -> list[Partial]:
    """Reduce several states as one, so that their partial results share a trip through shared memory."""

    def body(left: Sequence[Value], right: Sequence[Value]) -> list[Value]:
        pairs = zip(regrouped(left, partials), regrouped(right, partials), strict=True)
        return flattened([merged(builder, pair) for pair in pairs])

    values: Sequence[Value] = flattened(partials)
    names = [each.combiner for each in partials for _ in each.fields]
    for dim in dims:
        if values and values[0].type.shape[dim] > 1:
            values = builder.reduce(names, values, dim, body)
    return regrouped(values, partials)


def reduce_in_pairs(builder: Builder, partials: Sequence[Partial]) -> list[Partial]:
    """Reduce rows by a tree of neighbours. Triton's own order would depend on the layout that it picks."""
    while partials and (shape := partials[0].fields[0].type.shape)[1] > 1:
        pairs = [builder.reshape(field, (shape[0], shape[1] // 2, 2)) for field in flattened(partials)]
        halved = flattened(reduce(builder, regrouped(pairs, partials), 2))
        partials = regrouped([builder.squeeze(field) for field in halved], partials)
    return list(partials)


def summarise(
    builder: Builder,
    combiner: str,
    slices: Sequence[Elements],
    *dims: int,
    before: Partial | None = None,
    shape: Shape | None = None,
) -> Partial:
    """A costly combiner's state after some dimensions of some tiles, from cheap reductions over them.

    Each reduction's result takes the `shape`, if one is given, before anything reads it.
    """

    def fold(cheap: str, term: Callable[..., Value | float]) -> Value:
        lanes = []
        for elements, valid in slices:
            if isinstance(value := term(*elements), float):
                value = builder.constant("c", Type(elements[0].type.dtype), repr(value))
            lanes.append(padded(builder, cheap, [value], valid, elements[0].type.shape))
        [folded] = reduce(builder, [merged(builder, lanes)], *dims)
        return folded.fields[0] if shape is None else builder.reshape(folded.fields[0], shape)

    from_folds = COMBINERS[combiner].summarise
    assert from_folds is not None
    return Partial(combiner, tuple(from_folds(builder.apply, fold, before.fields if before else None)))
