"""The pass that Inductor runs on every forward and backward graph."""

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch._functorch.aot_autograd import get_aot_graph_name
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

from inductor_ext.codegen import pipeline
from inductor_ext.errors import BuildError, BuildWarning, InvarianceWarning, SkipWarning, Unsupported
from inductor_ext.fx.matmuls import allows_tf32
from inductor_ext.fx.nodes import source_line
from inductor_ext.inductor.autotune import Stopwatch, stopwatch_for
from inductor_ext.inductor.debug import record_kernels
from inductor_ext.inductor.decompositions import decompose
from inductor_ext.inductor.lowering import keep_strides
from inductor_ext.inductor.sampling import draw_by_argmax
from inductor_ext.inductor.settings import compile_threads, lacks_python_wrapper, source_digest, uuids_of
from inductor_ext.inductor.spellings import as_inductor_writes_them
from inductor_ext.options import Options
from inductor_ext.plan.declined import Declined
from inductor_ext.plan.joint.patterns import reveal_attention
from inductor_ext.plan.passes import plan
from inductor_ext.plan.uncovered import uncovered
from inductor_ext.plan.workspace import Lessons, TargetOf, Workspace
from inductor_ext.region import op
from inductor_ext.runtime.devices import device_target
from schedules.target import Target

log = logging.getLogger(__name__)

_SKIPPED: set[str] = set()
"""The names that the option `skip` has matched in this process."""


def take_regions(
    graph: Graph, target_of: TargetOf, options: Options, skipped: set[str], referee: Stopwatch | None = None
) -> list[Declined]:
    """The names that the option `skip` has matched are added to `skipped`."""
    reveal_attention(graph)
    decompose(graph)
    draw_by_argmax(graph)
    declined = _planned(graph, target_of, options, skipped, referee)
    as_inductor_writes_them(graph)
    return declined


def _planned(
    graph: Graph, target_of: TargetOf, options: Options, skipped: set[str], referee: Stopwatch | None
) -> list[Declined]:
    """Plan on a copy of the graph until every kernel of the plan builds as planned, and then commit that."""
    lessons, referee = Lessons(), None if options.batch_invariant else referee
    while True:
        workspace = Workspace(graph, target_of, options, config.emulate_precision_casts, lessons, referee)
        try:
            declined = plan(workspace)
        except Exception as error:
            report_failure(options, "planning failed", error, "the whole graph")
            return []
        try:
            skipped.update({launch.spec.name for launch in workspace.launches.values()} & set(options.skip))
            if not _learnt_more(workspace, lessons):
                break
        except OSError as error:
            report_failure(options, "Triton cannot use its cache or its tools", error, "the whole graph")
            return []
    for node, launch in workspace.launches.items() if referee else ():
        node.update_arg(0, op.dumps(referee.fastest(launch.spec)[0]))  # type: ignore[union-attr]
    if workspace.has_changes:
        workspace.scratch.commit()
        keep_strides(graph)
    if options.batch_invariant and (left := uncovered(graph)):
        message = f"batch_invariant does not cover {', '.join(left)}: their bits may depend on the batch"
        warnings.warn(message, InvarianceWarning, stacklevel=2)
    return declined


def _learnt_more(workspace: Workspace, lessons: Lessons) -> bool:
    """Build a plan's kernels. Note each that `skip` names, that fails, or that is slower than planned."""
    launches, options = workspace.launches, workspace.options
    if unwanted := [launch.origins for launch in launches.values() if launch.spec.name in options.skip]:
        lessons.skipped.update(*unwanted)
        return True
    if disappointments := workspace.disappointments():
        # Each decline may bring another, so after the second attempt nothing is counted on.
        lessons.doubted.update(workspace.scratch.originals.values() if lessons.doubted else disappointments)
        return True
    nodes = {launch.spec: node for node, launch in launches.items()}
    errors = pipeline.build_all(nodes, compile_threads())
    for spec, error in errors.items():
        if isinstance(error, OSError):
            raise error
        lessons.failed[spec.region] = str(error)
        if not isinstance(error, Unsupported):
            what = f"{spec.name} failed to build"
            lessons.failed[spec.region] = f"{what}: {type(error).__name__}: {error}"
            report_failure(options, what, error, "it", source_line(nodes[spec]))
    if errors or options.batch_invariant:
        return bool(errors)
    known = len(lessons.slowdowns)
    for spec, node in nodes.items():
        slowdown = pipeline.build(spec, pipeline.traced_variant(spec), spec.hints).slowdown
        if slowdown > 1 and spec.region.is_matmul:
            lessons.slowdowns.setdefault(launches[node].priced_as, slowdown)
    return len(lessons.slowdowns) > known


def report_failure(options: Options, what: str, error: Exception, left: str, origin: str = "") -> None:
    """A warning, or an error where all that we support is claimed."""
    message = f"{what}: {type(error).__name__}: {error}" + f"\nIt comes from {origin}" * bool(origin)
    if options.claims_all:
        raise BuildError(message) from error
    warnings.warn(f"{message}\nInductor compiles {left} instead.", BuildWarning, stacklevel=2)


def warn_of_unmatched(options: Options, skipped: set[str]) -> None:
    if unmatched := [name for name in options.skip if name not in skipped]:
        message = f"the option skip names {', '.join(unmatched)}, but no kernel so far has had that name"
        warnings.warn(f"{message}; a name changes with sizes, dtypes and options", SkipWarning, stacklevel=2)


class RegionPass(CustomGraphPass):
    def __init__(
        self, options: Options, earlier: Sequence[Callable[[Graph], Any]], breaks: bool = False
    ) -> None:
        """`earlier` are the user's own passes for this hook. If the graph `breaks`, more graphs will come."""
        self._options, self._earlier, self._breaks = options, earlier, breaks

    def __call__(self, graph: Graph) -> None:
        for each in self._earlier:
            each(graph)
        if reason := lacks_python_wrapper({}):
            log.warning("inductor_ext leaves this graph to Inductor: %s", reason)
            return
        target_of = functools.partial(device_target, options=self._options)
        for declined in take_regions(graph, target_of, self._options, _SKIPPED, stopwatch_for(graph)):
            log.info("left %s to Inductor: %s (%s)", declined.op, declined.reason, declined.source_line)
        record_kernels(graph)
        if not (self._breaks or "forward" in get_aot_graph_name()):
            warn_of_unmatched(self._options, _SKIPPED)

    def uuid(self) -> str | None:
        """Inductor's caches key on this. None turns them off, as a user's pass without a uuid would."""
        if self._options.batch_invariant or self._options.skip:
            return None  # A graph from the cache would come without the warnings that these options give.
        theirs = uuids_of(self._earlier)
        machines = [(target.chip, target.calibration) for target in self._targets()]
        return (
            repr((source_digest(), self._options, machines, allows_tf32(), theirs)) if all(theirs) else None
        )

    def _targets(self) -> Iterator[Target]:
        """Of every device that a graph could be on."""
        gpus = (torch.device("cuda", index) for index in range(torch.cuda.device_count()))
        for device in (torch.device("cpu"), *gpus):
            with contextlib.suppress(Unsupported):
                yield device_target(device, self._options)
