"""Show a graph's kernels where torch's users look: in the log, and in Inductor's debug directory."""

import dataclasses
import json
import logging
from pathlib import Path

from torch._inductor import config
from torch._inductor.virtualized import V
from torch.fx import Graph

from inductor_ext.codegen import pipeline
from inductor_ext.fx.nodes import source_line
from inductor_ext.region import codec, op
from inductor_ext.region.printer import print_region
from inductor_ext.transforms.nest import print_nest

log = logging.getLogger(__name__)


def record_kernels(graph: Graph) -> None:
    """`TORCH_COMPILE_DEBUG=1` sets `trace.enabled`."""
    if not (config.trace.enabled or log.isEnabledFor(logging.INFO)):
        return
    lines: dict[op.Spec, list[str]] = {}
    for node in graph.find_nodes(op="call_function", target=op.LAUNCH):
        lines.setdefault(op.loads(node.args[0]), []).append(source_line(node))
    for spec, origins in lines.items():
        built = pipeline.build(spec, pipeline.traced_variant(spec), spec.hints)
        log.info(
            "took %s: %s; predicted %.1f us (%s)", spec.name, built.schedule, built.estimate.us, origins[0]
        )
        log.debug("the source of %s:\n%s", spec.name, built.source.text)
        if config.trace.enabled:
            _dump(Path(V.debug.filename("inductor_ext"), spec.name), spec, built, origins)


def _dump(folder: Path, spec: op.Spec, built: pipeline.Built, origins: list[str]) -> None:
    schedule = {
        "chip": spec.chip.name,
        "source_lines": list(dict.fromkeys(origins)),
        "strategy": built.strategy.name,
        "schedule": dataclasses.asdict(built.schedule),
        "predicted_us": built.estimate.us,
        "bound": built.estimate.bound,
        "runners_up": [{"schedule": str(other), "predicted_us": us} for other, us in built.runners_up],
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "region.json").write_text(json.dumps(codec.encode(spec.region)) + "\n", "utf-8")
    (folder / "region.txt").write_text(f"{print_region(spec.region)}\n\n{print_nest(spec.region)}\n", "utf-8")
    (folder / "schedule.json").write_text(json.dumps(schedule, indent=2) + "\n", "utf-8")
    (folder / "kernel.py").write_text(built.source.text, "utf-8")
