"""Fold a reduction's launch into the matmul that reads its result, where that is predicted to pay."""

import contextlib
import functools
import math
from collections.abc import Iterable, Iterator
from typing import Any, cast

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.fx.matmuls import is_matmul
from inductor_ext.fx.nodes import fake, tensor_inputs
from inductor_ext.fx.views import final_readers
from inductor_ext.plan.decision import decide
from inductor_ext.plan.pricing import MANY_ROWS, has_static_rows
from inductor_ext.plan.proposal import Change, Output, Price, Proposal, against_ours
from inductor_ext.plan.workspace import INDUCTORS_US, Workspace
from inductor_ext.region.candidate import Candidate
from inductor_ext.transforms.norms import Handover, commuted, handed_over, inlined
from inductor_ext.transforms.rows import rows_of
from schedules import margins
from schedules.main_loops import MAIN_LOOPS
from schedules.matmul import SMALLEST_SIDE, NothingFits

_GROUPS = (16, 32, 128)
"""How many columns one partial sum covers. Wide groups leave fewer sums; narrow ones allow small tiles."""


def fold_norms(workspace: Workspace) -> None:
    launches = {} if workspace.options.batch_invariant else workspace.launches
    for norm in filter(workspace.is_our_reduction, launches):
        readers = list(final_readers(user for result in norm.users for user in result.users))
        try:
            decide(workspace, *_Folding(workspace, norm).proposals())
        except Unsupported as reason:
            if any(map(is_matmul, readers)):
                workspace.note_apart(norm, "the matmul that reads it: that stays with the library")
            elif any(map(workspace.is_our_matmul, readers)):
                workspace.note_apart(norm, f"the matmul that reads it: {reason}")


def _has_few_rows(candidate: Candidate[Node]) -> bool:
    """With more, it would cost too much that every tile reads each term of a residual's sum."""
    rows = candidate.region.extents[candidate.region.rows]
    return bool(rows.is_Integer and rows <= SMALLEST_SIDE)


class _Folding:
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
        self._norm_us = self._us([candidate])

    def _is_matmul(self, node: Node) -> bool:
        return self._workspace.is_our_matmul(node) and self._workspace.fusion.together(self._norm, node)

    def proposals(self) -> list[Proposal]:
        if not (changes := [*filter(self._keeps_main_loops, self._changes())]):
            raise Unsupported("that would lose the main loop that the option gluon asks for")
        return [*map(self._priced, changes)]

    def _changes(self) -> Iterator[Change]:
        """The statistic comes from a pass of the consumer's, from its loop along K, or from the producer."""
        scaled_last = self._inlined.with_region(commuted(self._inlined.region))
        for consumer in (self._inlined, scaled_last):
            results = self._relaunch(change := Change(), self._consumer, consumer, self._norm_us)
            change.replace(self._others, results[len(results) - len(self._others) :])
            yield change
        if (launch := self._producer) is None or self._others:
            return
        producer, output = self._workspace.candidate_of(launch), cast(int, self._row.args[1])
        for group in _GROUPS[not _has_few_rows(producer) :]:
            with contextlib.suppress(Unsupported):
                handover = handed_over(scaled_last, self._row, producer, output, group)
                if all(node.op == "placeholder" or node < launch for node in handover.producer.inputs):
                    yield self._with_handover(launch, scaled_last, handover)

    def _with_handover(self, launch: Node, consumer: Candidate[Any], handover: Handover[Node]) -> Change:
        """In the report, the producer stands for as much of the norm's time as the fold costs it."""
        change, before = Change(), self._workspace.candidate_of(launch)
        share_us = min(max(self._us([handover.producer]) - self._us([before]), 0), self._norm_us)
        sums = self._relaunch(change, launch, handover.producer, share_us)[len(before.region.outputs) :]
        self._relaunch(
            change, self._consumer, consumer.with_region(handover.consumer, *sums), self._norm_us - share_us
        )
        return change

    def _relaunch(
        self, change: Change, launch: Node, candidate: Candidate[Any], more_us: float
    ) -> list[Output]:
        replaced_us, origins = launch.meta[INDUCTORS_US], [launch, *[self._norm] * (launch is self._consumer)]
        results = change.launch(candidate, origins, inductors_us=replaced_us and replaced_us + more_us)
        change.replace_launch(launch, results)
        return results

    def _keeps_main_loops(self, change: Change) -> bool:
        spec = self._pricing.spec
        for launch in change.launches if self._pricing.options.gluon else ():
            old = spec(self._workspace.candidate_of(launch.origins[0])).strategy
            if MAIN_LOOPS[old].by_hand and spec(launch.candidate).strategy != old:
                return False
        return True

    def _priced(self, change: Change) -> Proposal:
        new = [launch.candidate for launch in change.launches]
        old = [*map(self._workspace.candidate_of, (*(x.origins[0] for x in change.launches), self._norm))]

        def price(rows: int | None, margin: margins.Margin, **more: Any) -> Price:
            return against_ours(self._us(new, rows), self._us(old, rows), margin, **more)

        at_many_rows = functools.partial(price, MANY_ROWS, margins.AT_LARGE_SIZES)
        more = {} if has_static_rows(new[-1]) else {"at_large_sizes": at_many_rows}
        return Proposal(change, price(None, margins.LEVEL, **more))

    def _us(self, candidates: Iterable[Candidate[Any]], rows: int | None = None) -> float:
        try:
            return self._pricing.in_sequence_us(
                [self._pricing.plan(x, rows=rows).predicted_us for x in candidates]
            )
        except NothingFits:
            return math.inf
