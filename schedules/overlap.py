"""Combining times without branches, so that fitting can run the cost model on whole arrays at once."""


def larger(a: float, b: float) -> float:
    return (a + b + abs(a - b)) / 2


def smaller(a: float, b: float) -> float:
    return (a + b - abs(a - b)) / 2


def overlapped(a: float, b: float, order: float) -> float:
    """Two activities that run side by side, and sometimes wait for each other.

    Order 1 is their sum, and a high order is the longer of the two.
    """
    return (a**order + b**order) ** (1 / order)
