"""Executes on the CPU the PTX that Triton compiles a kernel to, for sm_80 to sm_120.

`launch.run` is the way in. `syntax.py` reads the text, `assemble.py` gives every register a slot, and the C++
in `core/` decodes each instruction once and runs the blocks. `build.py` compiles that on first use.

A launch ends with a `Fault` on an access that is out of bounds or misaligned, a failed assertion or a
deadlock, and with `Unsupported` on an instruction that is not modelled. Registers and shared memory start as
NaNs, and an asynchronous copy leaves NaNs until it is waited for. In a few blocks of each launch, vector
clocks look for races and missing proxy fences, which come back as findings.

What it does not model:

- ptxas and the hardware. It runs PTX and not SASS. ptxas fuses more multiplications with additions, and adds
  waits for wgmmas, so a finding about a wgmma's registers has to be checked in the SASS.
- Exact bits. Approximate instructions are correctly rounded. Tensor cores add in float32, also for FP8.
- Time, and blocks or launches that overlap. Blocks run one by one in a random order, so a race between two
  blocks shows only if it changes a result, and a barrier across the grid never opens. A dependent kernel is
  checked to wait before it touches global memory or allocates tensor memory, and its signal is noted.
- Order within a warp. Its lanes count as synchronised. `wgmma.fence` and tcgen05's fences do nothing.
- Clusters, recursion, printing, tensor maps made on the device, block-scaled products and `tcgen05.cp`.
"""
