import itertools
import math
import random

import pytest
from sympy import Integer

from inductor_ext.fx.placement import M, N
from inductor_ext.fx.views import Flip, Permute, Reshape, Slice
from inductor_ext.region.index import Space, Within, contiguous_strides, known_divisor, size_symbol
from inductor_ext.region.notation import evaluate, parse, spell

S0, S1 = size_symbol(0), size_symbol(1)
SPACE = Space({M: Integer(24), N: Integer(64)})


def ints(values):
    return tuple(map(Integer, values))


@pytest.mark.parametrize(
    ("x", "divisor", "quotient", "remainder"),
    [
        ("m * 64 + n", 64, "m", "n"),
        ("m * 64 + n", 32, "m * 2 + n // 32", "n % 32"),
        ("m * 64 + n", 128, "m // 2", "(m % 2) * 64 + n"),
        ("n // 4", 4, "n // 16", "(n // 4) % 4"),
        ("n % 16", 4, "(n // 4) % 4", "n % 4"),
        ("n - 3", 2, "(n + 1) // 2 - 2", "(n + 1) % 2"),
    ],
)
def test_division_is_simplified(x, divisor, quotient, remainder):
    assert SPACE.divmod(parse(x), Integer(divisor)) == (parse(quotient), parse(remainder))


def test_symbolic_digits_are_joined_again():
    space = Space({M: S0 * S1, N: Integer(48)})
    index = Reshape((S0 * S1, Integer(48)), (S0, S1, Integer(6), Integer(8))).forward(space, (M, N))[0]
    assert list(map(spell, index)) == ["m // s1", "m % s1", "n // 8", "n % 8"]
    assert space.linearize(index, contiguous_strides((S0, S1, Integer(6), Integer(8)))) == 48 * M + N


def test_what_is_not_proved_is_not_assumed():
    space = Space({M: S0, N: S1})
    assert space.holds(Within(M * S1 + N, S0 * S1))
    assert not space.holds(Within(M, S1))
    assert not space.holds(Within(M - 1, S0))
    assert known_divisor(8 * S0 + 4) == 4
    assert space.divmod(8 * S0 + 4, Integer(8)) == (S0, 4)


@pytest.mark.parametrize(
    ("address", "extent", "width"),
    [
        ("m * 64 + n", 64, 8),
        ("m * 68 + n", 64, 4),
        ("m * 64 + n + 2", 64, 2),
        ("m * 64 + n", 63, 1),
        ("m * 128 + n * 2", 64, 1),
        ("(n // 4) * 512 + m * 4 + n % 4", 64, 4),
    ],
)
def test_vector_width(address, extent, width):
    assert SPACE.vector_width(parse(address), (Within(N, Integer(extent)),), N, 8) == width


def random_view(rng, shape):
    """A view of a shape, and the shape that results."""
    dim = rng.randrange(len(shape))
    match rng.randrange(5):
        case 0:
            dims = tuple(rng.sample(range(len(shape)), len(shape)))
            return Permute(dims), tuple(shape[d] for d in dims)
        case 1:
            start, step = rng.randrange(shape[dim]) // 2, rng.randint(1, 3)
            length = rng.randint(1, len(range(start, shape[dim], step)))
            return Slice(dim, *ints((start, length, step))), (*shape[:dim], length, *shape[dim + 1 :])
        case 2:
            return Flip((dim,), ints(shape)), shape
    result, rest = [], math.prod(shape)
    for _ in range(rng.randrange(4)):
        result.append(rng.choice([d for d in range(1, rest + 1) if rest % d == 0]))
        rest //= result[-1]
    return Reshape(ints(shape), ints((*result, rest))), (*result, rest)


def truncating(expr, point):
    """The value as Triton computes it. Asserts that nothing negative is divided."""
    for division in expr.atoms(*map(type, (parse("m // 2"), parse("m % 2")))):
        assert evaluate(division.args[0], point) >= 0
    return evaluate(parse(spell(expr)), point)


@pytest.mark.parametrize("seed", range(150))
def test_random_chains_of_views_map_each_element_there_and_back(seed):
    rng = random.Random(seed)
    first = shape = rng.choice([4, 6, 9, 12]), rng.choice([2, 8, 10, 18])
    space = Space(dict(zip((M, N), ints(first), strict=True)))
    index, mask, views = (M, N), (), []
    for _ in range(rng.randint(1, 5)):
        view, shape = random_view(rng, shape)
        index, conditions = view.forward(space, index)
        mask, views = mask + conditions, [view, *views]
    address = space.linearize(index, contiguous_strides(ints(shape)))
    back = index
    for view in views:
        back = view.backward(space, back)

    reached = []
    for values in itertools.product(*map(range, first)):
        point = dict(zip((M, N), values, strict=True))
        if all(0 <= truncating(each.index, point) < each.extent for each in mask):
            reached.append(truncating(address, point))
            assert tuple(truncating(i, point) for i in back) == values
    assert sorted(reached) == list(range(math.prod(shape)))


def test_parsing_evaluates_nothing():
    with pytest.raises(ValueError, match="not an index expression"):
        parse("__import__('os').getpid()")
