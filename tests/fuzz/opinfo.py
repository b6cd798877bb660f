"""Run torch's own samples of each op in our tables through our kernels: `python -m tests.fuzz.opinfo`."""

import argparse
import collections
import itertools
import sys
import warnings

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from inductor_ext.errors import BuildWarning
from inductor_ext.fx.matmuls import MATMUL_OPS
from inductor_ext.fx.reductions import REDUCTIONS
from inductor_ext.region.ops import ALIASES, OPS
from tests.fuzz.judge import first_fault
from tests.virtual_gpu import gpu

DTYPES = (torch.float32, torch.bfloat16, torch.int32, torch.bool)
_POINTWISE = {*OPS, *ALIASES, "nn.functional.relu", "addcmul"}
_COMPOSED = {
    "softmax",
    "log_softmax",
    "logsumexp",
    "std",
    "nn.functional.layer_norm",
    "nn.functional.rms_norm",
}


def _infos():
    from torch.testing._internal.common_methods_invocations import op_db  # It changes torch's settings.

    names = {*_POINTWISE, *REDUCTIONS, *MATMUL_OPS, *_COMPOSED}
    return {info.full_name: info for info in op_db if info.name in names}


def names():
    return list(_infos())


def _in_a_region(result):
    """A pointwise op is ours only beside a matmul or a reduction, so this takes the maximum of two copies."""
    return result.unsqueeze(-1).expand(*result.shape, 2).amax(-1)


def run_samples(name, dtypes=DTYPES, most=None):
    """Counts, and a description of each fault. A shared one is stock Inductor's too."""
    info, counts, faults = _infos()[name], collections.Counter(), []
    is_pointwise = info.name in _POINTWISE or info.variant_test_name == "binary"
    for dtype in (dtype for dtype in dtypes if dtype in info.supported_dtypes("cuda")):
        for number, sample in enumerate(itertools.islice(info.sample_inputs("cuda", dtype), most)):

            def program(*args, sample=sample):
                result = info.op(*args, **sample.kwargs)
                return _in_a_region(result) if is_pointwise else result

            args = sample.input, *sample.args
            fault, ours = _outcome(program, args, backend="inductor_ext", options={"claim": "all"})
            shared = bool(fault and _outcome(program, args, backend="inductor")[0])
            counts.update(
                samples=1, ours=int(ours), shared=int(shared), mismatches=int(bool(fault) and not shared)
            )
            if fault:
                faults.append(f"{'SHARED' if shared else 'MISMATCH'}: {dtype}, sample {number}: {fault}")
    return counts, faults


def _outcome(program, args, **settings):
    def outputs(fn, args):
        return {f"result {i}": each for i, each in enumerate(tree_leaves(fn(*args)))}

    wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, args)
    torch._dynamo.reset()
    with gpu.recording() as recorded, warnings.catch_warnings(action="ignore"):
        warnings.simplefilter("error", BuildWarning)
        eager, exact = outputs(program, args), outputs(program, wide)
        eps = max((torch.finfo(x.dtype).eps for x in eager.values() if x.is_floating_point()), default=0)
        try:
            fault = first_fault(outputs(torch.compile(program, **settings), args), eager, exact, eps)
        except Exception as error:
            fault = repr(error)[:300]
    return fault, any(launch.kind == "ours" for launch in recorded.launches)


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.fuzz.opinfo", description=__doc__)
    parser.add_argument("ops", nargs="*", help="OpInfo's names; all by default")
    counts = collections.Counter()
    for name in parser.parse_args().ops or gpu.call(names):
        found, faults = gpu.call(run_samples, name)
        counts += found
        print(
            f"{name}: {found['ours']} of {found['samples']} ran our kernels", *faults, sep="\n  ", flush=True
        )
    print(
        f"{counts['samples']} samples, {counts['ours']} ran our kernels, {counts['mismatches']} mismatches, "
        f"{counts['shared']} more that Inductor shares"
    )
    return int(counts["mismatches"] > 0)


if __name__ == "__main__":
    sys.exit(main())
