"""Fold a reduction's launch into the matmul that reads its result, where that is predicted to pay."""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import cast

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.fx.nodes import fake, tensor_inputs
from inductor_ext.fx.views import final_readers
from inductor_ext.plan.pricing import MANY_ROWS, MOST_LOSS_AT_MANY_ROWS, has_static_rows
from inductor_ext.plan.workspace import INDUCTORS_US, Workspace
from inductor_ext.region.candidate import Candidate
from inductor_ext.transforms.norms import Handover, commuted, handed_over, inlined
from inductor_ext.transforms.rows import rows_of
from schedules.matmul import SMALLEST_SIDE, NothingFits

_GROUPS = (32, 128)
"""How many columns one partial sum covers. Wide groups leave fewer sums; narrow ones allow small tiles."""


def fold_norms(workspace: Workspace) -> None:
    for norm in () if workspace.options.batch_invariant else workspace.launches:
        if workspace.kind_of(norm) == "reduction":
            with workspace.attempt():
                _fold(workspace, norm)


def _fold(workspace: Workspace, norm: Node) -> None:
    readers = list(final_readers(user for result in norm.users for user in result.users))
    try:
        site = _Site(workspace, norm)
        site.apply(site.best())
    except Unsupported as reason:
        if any(map(is_matmul, readers)):
            workspace.note_apart(norm, "the matmul that reads it: that stays with the library")
        elif "matmul" in map(workspace.kind_of, readers):
            workspace.note_apart(norm, f"the matmul that reads it: {reason}")


def _has_few_rows(candidate: Candidate[Node]) -> bool:
    """With more, it would cost too much that every tile reads each term of a residual's sum."""
    rows = candidate.region.extents[candidate.region.rows]
    return bool(rows.is_Integer and rows <= SMALLEST_SIDE)


@dataclass(frozen=True)
class Fold:
    consumer: Candidate[Node]
    handover: Handover[Node] | None = None


class _Site:
    def __init__(self, workspace: Workspace, norm: Node) -> None:
        """Raises `Unsupported` unless `norm` is the launch of a reduction of one tensor, for one matmul."""
        self._workspace, self._pricing, self._norm = workspace, workspace.pricing(norm), norm
        candidate, results = workspace.candidate_of(norm), list(norm.users)
        normed = [x for x in results if len(x.users) == 1 and self._is_matmul(next(iter(x.users)))]
        if not normed or len(results) != len(candidate.region.outputs):
            raise Unsupported("something else reads the result")
        result = min(normed, key=lambda each: next(iter(each.users)))
        [consumer], output = result.users, cast(int, result.args[1])
        self._others = sorted((x for x in results if x is not result), key=lambda x: cast(int, x.args[1]))
        if self._others and not _has_few_rows(candidate):
            raise Unsupported("it also stores another result, such as a residual")
        if any(not consumer < user for other in self._others for user in other.users):
            raise Unsupported("another of its results is needed before the matmul ends")
        rows = [candidate.inputs[load.input] for load in rows_of(candidate.region).streamed_loads.values()]
        self._consumer, self._row = consumer, max(rows, key=lambda node: fake(node).ndim) if rows else norm
        self._producer = next(filter(self._is_matmul, tensor_inputs(self._row)), None)
        self._inlined = inlined(candidate, result, workspace.candidate_of(consumer), output)

    def _is_matmul(self, node: Node) -> bool:
        return self._workspace.kind_of(node) == "matmul" and self._workspace.fusion.together(self._norm, node)

    def best(self) -> Fold:
        folds = [
            fold for fold in self._folds() if self._keeps_strategies(fold) and self._holds_for_many_rows(fold)
        ]
        if not (best := min([None, *folds], key=self._us)):
            raise Unsupported("two launches are predicted to be faster")
        return best

    def _folds(self) -> Iterator[Fold]:
        """The statistic comes from a pass of the consumer's, from its loop along K, or from the producer."""
        scaled_last = self._inlined.with_region(commuted(self._inlined.region))
        yield Fold(self._inlined)
        yield Fold(scaled_last)
        if (launch := self._producer) is None or self._others:
            return
        producer, output = self._workspace.candidate_of(launch), cast(int, self._row.args[1])
        for group in _GROUPS:
            with contextlib.suppress(Unsupported):
                handover = handed_over(scaled_last, self._row, producer, output, group)
                if all(node.op == "placeholder" or node < launch for node in handover.producer.inputs):
                    yield Fold(scaled_last, handover)

    def _launches(self, fold: Fold | None) -> dict[Node, Candidate[Node]]:
        """From the producer to the consumer, after a fold or as they are."""
        nodes = filter(None, (self._producer, None if fold else self._norm, self._consumer))
        launches = {node: self._workspace.candidate_of(node) for node in nodes}
        if fold and fold.handover and self._producer:
            stand_ins = [self._row] * len(fold.handover.producer.region.outputs)
            consumer = fold.consumer.with_region(fold.handover.consumer, *stand_ins)
            return {self._producer: fold.handover.producer, self._consumer: consumer}
        return launches | {self._consumer: fold.consumer} if fold else launches

    def _keeps_strategies(self, fold: Fold) -> bool:
        """A fold must not cost a matmul the main loop that was asked for."""
        strategy, launches = self._pricing.strategy, self._launches(fold).items()
        asked_for = ((strategy(self._workspace.candidate_of(node)), new) for node, new in launches)
        return all(
            strategy(new) is old for old, new in asked_for if old.on_request and self._pricing.options.gluon
        )

    def _holds_for_many_rows(self, fold: Fold) -> bool:
        if has_static_rows(fold.consumer):
            return True
        return self._us(fold, MANY_ROWS) <= MOST_LOSS_AT_MANY_ROWS * self._us(None, MANY_ROWS)

    def _us(self, fold: Fold | None, rows: int | None = None) -> float:
        try:
            return sum(self._pricing.plan(x, rows=rows).predicted_us for x in self._launches(fold).values())
        except NothingFits:
            return math.inf

    def apply(self, fold: Fold) -> None:
        workspace, before, after = self._workspace, self._launches(None), self._launches(fold)
        norm_us = self._pricing.plan(before[self._norm]).predicted_us
        if not (fold.handover and (producer := self._producer)):
            results = self._relaunch(self._consumer, fold.consumer, norm_us)
            if self._others:
                workspace.surgeon.replace(self._others, results[-len(self._others) :])
            workspace.swap(self._consumer, results)
            return
        # In the report, the producer stands for as much of the norm's time as the fold costs it.
        old_us, new_us = (self._pricing.plan(each[producer]).predicted_us for each in (before, after))
        share_us = min(max(new_us - old_us, 0), norm_us)
        results = self._relaunch(producer, after[producer], share_us)
        consumer = fold.consumer.with_region(
            fold.handover.consumer, *results[len(before[producer].region.outputs) :]
        )
        workspace.swap(self._consumer, self._relaunch(self._consumer, consumer, norm_us - share_us))
        workspace.swap(producer, results)

    def _relaunch(self, launch: Node, candidate: Candidate[Node], more_us: float) -> list[Node]:
        replaced_us, origins = launch.meta[INDUCTORS_US], [launch, *[self._norm] * (launch is self._consumer)]
        return self._workspace.launch(origins, candidate, inductors_us=replaced_us and replaced_us + more_us)
