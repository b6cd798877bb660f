"""Fold a reduction's launch into the matmul that reads its result, where that is predicted to pay."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from torch.fx import Node

from inductor_ext.errors import Unsupported
from inductor_ext.regions.nodes import tensor_inputs
from inductor_ext.regions.norms import Handover, commuted, handed_over, inlined
from inductor_ext.regions.passes_over_rows import Passes
from inductor_ext.regions.problems import describe_matmul, describe_reduction
from inductor_ext.regions.region import Load, M
from inductor_ext.regions.tma import operand_descriptors
from inductor_ext.regions.translator import Candidate
from inductor_ext.regions.workspace import (
    INDUCTORS_US,
    MANY_ROWS,
    MOST_LOSS_AT_MANY_ROWS,
    Workspace,
    as_traced,
)
from schedules import hopper, reduction
from schedules.matmul import NothingFits
from schedules.planning import plan_ours
from schedules.target import Target

_GROUPS = (32, 128)
"""How many columns one partial sum covers. Wide groups leave fewer sums; narrow ones allow small tiles."""


@dataclass(frozen=True)
class _Fold:
    consumer: Candidate
    handover: Handover | None = None


class Folding:
    def __init__(self, workspace: Workspace, norm: Node, target: Target) -> None:
        """Raises `Unsupported` unless `norm` is the launch of a reduction of one tensor, for one matmul."""
        self._workspace, self._target, self._norm = workspace, target, norm
        candidate, results = workspace.candidate_of(norm), list(norm.users)
        readers = {user for result in results for user in result.users}
        loads = [candidate.region.values[i] for i in Passes(candidate.region).streamed_loads]
        rows = {candidate.inputs[load.input] for load in loads if isinstance(load, Load)}
        if len(results) != 1 or len(readers) != 1 or not self._is_matmul(consumer := readers.pop()):
            raise Unsupported("something else reads the result")
        self._consumer, self._row = consumer, max(rows, key=lambda node: node.meta["val"].ndim, default=norm)
        self._producer = next(filter(self._is_matmul, tensor_inputs(self._row)), None)
        self._inlined = inlined(candidate, results[0], workspace.candidate_of(consumer))

    def _is_matmul(self, node: Node) -> bool:
        """One that is free to take on more. Hopper's persistent kernel has no prologue and no reductions."""
        workspace = self._workspace
        if workspace.kind_of(node) != "matmul" or not workspace.fusion.together(self._norm, node):
            return False
        region, sizes = as_traced(workspace.candidate_of(node))
        persistent = workspace.options.gluon and hopper.applies(describe_matmul(region, sizes), self._target)
        return not (persistent and operand_descriptors(region))

    def fold(self) -> None:
        folds = [fold for fold in self._folds() if self._holds_for_many_rows(fold)]
        if folds and self._us(best := min(folds, key=self._us)) < self._us(None):
            self._apply(best)

    def _folds(self) -> Iterator[_Fold]:
        """The statistic comes from a pass of the consumer's, from its loop along K, or from the producer."""
        scaled_last = self._inlined.with_region(commuted(self._inlined.region))
        yield _Fold(self._inlined)
        yield _Fold(scaled_last)
        for group in _GROUPS if self._producer else ():
            with contextlib.suppress(Unsupported):
                assert self._producer is not None
                producer, output = self._workspace.candidate_of(self._producer), self._row.args[1]
                handover = handed_over(scaled_last, self._row, producer, output, group)  # type: ignore[arg-type]
                if all(
                    node.op == "placeholder" or node < self._producer for node in handover.producer.inputs
                ):
                    yield _Fold(scaled_last, handover)

    def _launches(self, fold: _Fold | None) -> list[Candidate]:
        """From the producer to the consumer, after a fold or as they are."""
        candidate_of = self._workspace.candidate_of
        producer = [candidate_of(self._producer)] if self._producer else []
        if fold is None:
            return [*producer, candidate_of(self._norm), candidate_of(self._consumer)]
        if fold.handover is None:
            return [*producer, fold.consumer]
        stand_ins = [self._row] * len(fold.handover.producer.region.outputs)
        return [fold.handover.producer, fold.consumer.with_region(fold.handover.consumer, *stand_ins)]

    def _us(self, fold: _Fold | None, rows: int | None = None) -> float:
        total = 0.0
        for candidate in self._launches(fold):
            region, sizes = as_traced(candidate)
            if region.kind == "reduction":
                norm = describe_reduction(region, sizes)
                total += reduction.predict_us(replace(norm, rows=rows or norm.rows), None, self._target)
                continue
            problem = describe_matmul(region, sizes)
            try:
                planned_us = plan_ours(replace(problem, m=rows or problem.m), self._target).predicted_us
                total += planned_us * self._workspace.lessons.slowdowns.get(candidate.region, 1)
            except NothingFits:
                return float("inf")
        return total

    def _holds_for_many_rows(self, fold: _Fold) -> bool:
        static = fold.consumer.region.space.extents[M].is_Integer
        return static or self._us(fold, MANY_ROWS) <= MOST_LOSS_AT_MANY_ROWS * self._us(None, MANY_ROWS)

    def _apply(self, fold: _Fold) -> None:
        workspace, consumer = self._workspace, fold.consumer
        norm_us = reduction.predict_us(
            describe_reduction(*as_traced(workspace.candidate_of(self._norm))), None, self._target
        )
        for candidate in self._launches(fold):
            workspace.spec(candidate, self._target)  # Raises before anything has changed.
        workspace.join(self._consumer, [self._norm])
        if fold.handover and self._producer:
            own = len(workspace.candidate_of(self._producer).region.outputs)
            results = self._relaunch(self._producer, fold.handover.producer, 0)
            consumer = consumer.with_region(fold.handover.consumer, *results[own:])
            self._swap(self._consumer, self._relaunch(self._consumer, consumer, norm_us))
            self._swap(self._producer, results)
        else:
            self._swap(self._consumer, self._relaunch(self._consumer, consumer, norm_us))

    def _relaunch(self, launch: Node, candidate: Candidate, more_us: float) -> list[Node]:
        replaced_us = launch.meta[INDUCTORS_US]
        return self._workspace.launch(launch, candidate, self._target, replaced_us and replaced_us + more_us)

    def _swap(self, launch: Node, results: list[Node]) -> None:
        if old := list(launch.users):
            self._workspace.surgeon.replace(old, [results[each.args[1]] for each in old])  # type: ignore[index]
