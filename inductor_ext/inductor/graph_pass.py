"""The pass that Inductor runs on every forward and backward graph."""

import functools
import logging
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph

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
from inductor_ext.regions.region import Region
from inductor_ext.regions.workspace import Workspace
from inductor_ext.runtime.devices import chip_of
from schedules.target import Target, UnsupportedChip, target_for, target_named

log = logging.getLogger(__name__)


def take_regions(
    graph: Graph, target_of: TargetOf, options: Options, referee: Stopwatch | None = None
) -> list[Declined]:
    """Replace regions by launches and build their kernels.

    If one does not build, or has a name that the user wants skipped, start over without it.
    """
    failed: dict[Region, str] = {}
    skipped: set[int] = set()
    referee = None if options.batch_invariant else referee
    while True:
        workspace = Workspace(graph, options, config.emulate_precision_casts, failed, skipped, referee)
        declined = claim_regions(workspace, target_of)
        nodes = graph.find_nodes(op="call_function", target=op.LAUNCH)
        if unwanted := [node for node in nodes if op.loads(node.args[0]).name in options.skip]:
            skipped.update(*map(workspace.origins_of, unwanted))
            workspace.surgeon.undo()
            continue
        launches = {op.loads(node.args[0]): node for node in nodes}
        errors = pipeline.build_all(launches, compile_threads())
        if not errors:
            for node in nodes if referee else ():
                node.update_arg(0, op.dumps(referee.fastest(op.loads(node.args[0]))[0]))  # type: ignore[union-attr]
            if options.batch_invariant and (left := uncovered(graph)):
                message = (
                    f"batch_invariant does not cover {', '.join(left)}: their bits may depend on the batch"
                )
                warnings.warn(message, InvarianceWarning, stacklevel=2)
            return declined
        for spec, error in errors.items():
            failed[spec.region] = f"{spec.name} failed to build: {error}"
            message = f"{failed[spec.region]}\nIt comes from {source_line(launches[spec])}"
            if options.claims_all:
                raise BuildError(message) from error
            warnings.warn(f"{message}\nInductor compiles it instead.", BuildWarning, stacklevel=2)
        workspace.surgeon.undo()


def device_target(device: torch.device, options: Options) -> Target:
    if device.type == "cuda":
        try:
            return target_for(chip_of(device))
        except UnsupportedChip as error:
            raise Unsupported(str(error)) from None
    if device.type == "cpu" and options.simulate:
        return target_named(options.simulate)
    raise Unsupported(
        f"it is on {device.type}" + ", and the option simulate is not set" * (device.type == "cpu")
    )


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
