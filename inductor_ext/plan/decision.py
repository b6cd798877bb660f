"""The one decision: whether a proposal is accepted. `schedules/margins.py` has its table."""

from dataclasses import replace
from typing import Any

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.plan.proposal import Price, Proposal
from inductor_ext.plan.workspace import Workspace
from schedules.target import Target


class TooSlow(Unsupported):
    def __init__(self, reason: str, price: Price) -> None:
        super().__init__(reason)
        self.times_us = price.ours_us, price.inductors_us


def objection(price: Price, target: Target) -> TooSlow | None:
    """Why a change at this price should not be made, if it should not."""
    how = "measured" if price.is_measured else "predicted"
    times = f"{how} {price.ours_us:.1f} us, against {price.inductors_us:.1f} us {price.rival}"
    if price.ours_us - price.hoped_us > price.margin.allowed_us(price.inductors_us, target):
        return TooSlow(times + ", which is too close" * (price.saved_us > 0), price)
    if (large := price.at_large_sizes()) and objection(large, target):
        return TooSlow(f"{times}, but its sizes are dynamic, and it would lose too much at large ones", price)
    return None


def decide(workspace: Workspace, *rivals: Proposal, is_wanted: bool = False) -> dict[Any, Node]:
    """Make the change that saves most, and return its nodes. Raises `TooSlow` if each is objected to.

    An option may ask for a change at any price. `claim="all"` asks for each that takes work from Inductor.
    """
    target = workspace.pricing(rivals[0].anchor).target

    def reason_against(price: Price) -> TooSlow | None:
        is_claimed = is_wanted or not (workspace.only_if_faster or price.rival_is_ours)
        return None if is_claimed else objection(price, target)

    ranked = sorted(rivals, key=lambda proposal: -proposal.price.saved_us)
    if not (best := next((each for each in ranked if not reason_against(each.price)), None)):
        raise reason_against(ranked[0].price)  # type: ignore[misc]
    counts_on_hopes = best.price.hopes and reason_against(replace(best.price, hoped_us=0))
    nodes = workspace.apply(best.change)
    workspace.hopes.update(best.price.hopes if counts_on_hopes else ())
    return nodes
