"""The pass that Inductor runs on every forward and backward graph."""

import functools
import logging
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node

import inductor_ext.inductor.lowering  # noqa: F401  (registers the lowering)
from inductor_ext import pipeline
from inductor_ext.errors import BuildError, BuildWarning, InvarianceWarning, Unsupported
from inductor_ext.inductor.autotune import Stopwatch, stopwatch_for
from inductor_ext.inductor.debug import record_kernels
from inductor_ext.inductor.settings import compile_threads, source_digest
from inductor_ext.options import Options
from inductor_ext.regions import op
from inductor_ext.regions.claims import Declined, TargetOf, claim_regions
from inductor_ext.regions.invariance import uncovered
from inductor_ext.regions.nodes import source_line
from inductor_ext.regions.products import allows_tf32
from inductor_ext.regions.workspace import PRICED_AS, Lessons, Workspace
from inductor_ext.runtime.devices import device_target
from schedules.target import Target

log = logging.getLogger(__name__)


def take_regions(
    graph: Graph, target_of: TargetOf, options: Options, referee: Stopwatch | None = None
) -> list[Declined]:
    """Replace regions by launches and build their kernels.

    Start over if one does not build, is slower as built than as planned, or is named by `skip`.
    """
    lessons = Lessons()
    failed = lessons.failed
    referee = None if options.batch_invariant else referee
    while True:
        workspace = Workspace(graph, options, config.emulate_precision_casts, lessons, referee)
        try:
            declined = claim_regions(workspace, target_of)
        except Exception as error:
            return _give_up(workspace, "planning failed", error)
        nodes = graph.find_nodes(op="call_function", target=op.LAUNCH)
        launches = {op.loads(node.args[0]): node for node in nodes}
        if unwanted := [node for node in nodes if op.loads(node.args[0]).name in options.skip]:
            lessons.skipped.update(*map(workspace.origins_of, unwanted))
        elif errors := pipeline.build_all(launches, compile_threads()):
            for spec, failure in errors.items():
                if isinstance(failure, OSError):
                    return _give_up(workspace, "Triton cannot use its cache or its tools", failure)
                if isinstance(failure, Unsupported):
                    failed[spec.region] = str(failure)
                    continue
                failed[spec.region] = f"{spec.name} failed to build: {type(failure).__name__}: {failure}"
                message = f"{failed[spec.region]}\nIt comes from {source_line(launches[spec])}"
                _report(options, message, failure, "it")
        elif not _learnt_of_a_slowdown(launches, lessons):
            break
        workspace.surgeon.undo()
    if not nodes:
        workspace.surgeon.undo()
    for node in nodes if referee else ():
        node.update_arg(0, op.dumps(referee.fastest(op.loads(node.args[0]))[0]))  # type: ignore[union-attr]
    if options.batch_invariant and (left := uncovered(graph)):
        message = f"batch_invariant does not cover {', '.join(left)}: their bits may depend on the batch"
        warnings.warn(message, InvarianceWarning, stacklevel=2)
    return declined


def _learnt_of_a_slowdown(launches: Mapping[op.Spec, Node], lessons: Lessons) -> bool:
    known = len(lessons.slowdowns)
    for spec, node in launches.items():
        slowdown = pipeline.build(spec, pipeline.traced_variant(spec), spec.hints).slowdown
        if slowdown > 1 and spec.region.kind == "matmul" and not spec.options.batch_invariant:
            lessons.slowdowns.setdefault(node.meta[PRICED_AS], slowdown)
    return len(lessons.slowdowns) > known


def _give_up(workspace: Workspace, what: str, error: Exception) -> list[Declined]:
    _report(workspace.options, f"{what}: {type(error).__name__}: {error}", error, "the whole graph")
    workspace.surgeon.undo()
    return []


def _report(options: Options, message: str, error: Exception, left: str) -> None:
    if options.claims_all:
        raise BuildError(message) from error
    warnings.warn(f"{message}\nInductor compiles {left} instead.", BuildWarning, stacklevel=2)


class RegionPass(CustomGraphPass):
    def __init__(
        self, options: Options, earlier: Sequence[Callable[[Graph], Any]], targets: Sequence[Target]
    ) -> None:
        """`earlier` are the user's own passes for this hook. `targets` are for the graph's devices."""
        self._options, self._earlier, self._targets = options, earlier, targets

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        target_of = functools.partial(device_target, options=self._options)
        for declined in take_regions(graph, target_of, self._options, stopwatch_for(graph)):
            log.info("left %s to Inductor: %s (%s)", declined.op, declined.reason, declined.source_line)
        record_kernels(graph)

    def uuid(self) -> str | None:
        """Inductor's caches key on this. None turns them off, as a user's pass without a uuid would."""
        if self._options.batch_invariant:
            return None  # A graph from the cache would come without the warning about what is not covered.
        theirs = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self._earlier]
        chips = [target.chip for target in self._targets]
        return repr((source_digest(), self._options, chips, allows_tf32(), theirs)) if all(theirs) else None
