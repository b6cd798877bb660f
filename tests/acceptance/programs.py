"""Small programs modelled on the ways other matmul and reduction compilers have failed users.

A case returns (fn, [args, ...]): compile fn once, then call it with each args tuple in order.
Never clone or `.to()` the arguments: their offsets, strides and aliasing are what is tested.
`source` is the public report that suggested the kind of fault; the program is not its reproducer.
"""

import torch
import torch.nn.functional as F

from tests.acceptance.cases import case
from tests.acceptance.inputs import far_apart, framed, ints, leaf, rnd, shifted, uni, weight
from tests.support.harness import BF16, DEVICE, F16, F32

F64, INF, NAN = torch.float64, float("inf"), float("nan")


@case(kind="shared_memory", source="https://github.com/iree-org/iree/issues/22992")
def big_tile_with_three_full_size_epilogue_inputs():
    """The tile budget has to count the epilogue's inputs, and 8-byte elements on call two."""

    def fn(x, w, gain, skip, floor):
        return torch.maximum((x @ w) * gain + skip, floor)

    def args(dt):
        return (rnd(256, 288, dtype=dt), weight(288, 256, dt), *(rnd(256, 256, dtype=dt) for _ in range(3)))

    return fn, [args(F32), args(F64)]


@case(kind="unaligned_padding", source="https://github.com/pytorch/pytorch/pull/177546")
def prime_sized_product_viewed_flat_after_a_graph_break():
    """A padded row stride that leaks out of the graph makes the view raise."""

    def fn(x, w):
        y = (x @ w).relu()
        torch._dynamo.graph_break()
        return y.view(-1)

    return fn, [(rnd(37, 131, dtype=F16), weight(131, 53, F16))]


@case(kind="unaligned_padding", source="https://github.com/pytorch/pytorch/issues/99649")
def one_past_a_tile_in_every_dim_with_a_2d_row_bias():
    """Padding M must leave the bias's broadcast dim alone. NaN lies beyond each operand's edge."""

    def fn(x, w, b):
        return F.linear(x, w, b)

    return fn, [(framed(rnd(65, 33)), framed(rnd(129, 33)), framed(rnd(1, 129)))]


@case(kind="epilogue_fusion", source="https://github.com/pytorch/pytorch/issues/167313")
def addmm_scalars_under_an_activation():
    """alpha and beta have to survive fusion, and beta=0 means the NaN addend is never used."""

    def fn(c, junk, x, w):
        scaled = F.gelu(torch.addmm(c, x, w, beta=-1.5, alpha=0.375))
        return scaled, torch.addmm(junk, x, w, beta=0, alpha=2).tanh()

    return fn, [(rnd(21, 34), torch.full((34,), NAN, device=DEVICE), rnd(21, 50), weight(50, 34))]


@case(kind="epilogue_fusion", source="https://github.com/pytorch/pytorch/issues/184247")
def product_combined_with_its_own_transpose():
    """This looks pointwise, but each output element needs a value from another tile."""

    def fn(x, w):
        y = x @ w
        return (y - 0.5 * y.t()).sigmoid()

    return fn, [(rnd(150, 24), weight(24, 150))]


@case(kind="prologue_fusion", source="https://github.com/pytorch/pytorch/pull/142401")
def prologues_that_turn_zero_into_one():
    """Both operands map a padded 0 to 1, so the K tail has to be masked after the prologue."""

    def fn(a, b):
        return a.cos() @ b.exp()

    return fn, [(rnd(26, 45), rnd(45, 31, std=0.5))]


@case(kind="masked_lanes", source="https://github.com/linkedin/Liger-Kernel/issues/518")
def layer_norm_of_off_centre_rows_just_past_a_power_of_two():
    """After the mean is subtracted a padded lane holds -mean, and must stay out of the variance."""

    def fn(x, g, b):
        return F.layer_norm(x, x.shape[-1:], g, b)

    return fn, [(rnd(7, n, mean=4.0), rnd(n), rnd(n)) for n in (129, 5)]


@case(kind="masked_lanes", source="https://github.com/gabrieldemarmiesse/torch-mojo-backend/pull/319")
def long_softmax_rows_that_start_with_minus_infinity():
    """A running maximum that is still -inf after whole blocks rescales by exp(-inf + inf)."""

    def fn(x):
        return x.softmax(-1), x.logsumexp(-1)

    x = rnd(3, 69_997, std=2.0)
    x[0, :40_000] = -INF
    x[1, :-1] = -INF
    x[2, 33_000:] = -INF
    return fn, [(x,)]


@case(kind="nan_inf_stability", source="https://github.com/pytorch/pytorch/issues/161150")
def rows_that_are_wholly_masked_or_hold_plus_infinity():
    """Eager gives NaN for the softmax of such a row, but -inf or +inf for its logsumexp."""

    def fn(x, hide):
        s = (x * 0.5).masked_fill(hide, -INF)
        return s.softmax(-1), s.logsumexp(-1)

    x, hide = rnd(8, 50), uni(0, 1, 8, 50) < 0.3
    hide[2] = True
    x[5, 9], hide[5, 9] = INF, False
    return fn, [(x, hide)]


@case(kind="nan_inf_stability", source="https://github.com/pytorch/pytorch/issues/100775")
def softmax_with_an_enormous_negative_scale():
    """If x * s - max is contracted into one fused multiply-add, the leftover overflows exp."""

    def fn(x, s):
        return (x * s).softmax(-1)

    return fn, [(rnd(12, 29), torch.tensor(-3.3e12, device=DEVICE))]


@case(kind="index_overflow", source="https://github.com/linkedin/Liger-Kernel/issues/803")
def row_norm_whose_last_row_is_past_int32():
    """There are few elements, so a check on numel alone would choose 32-bit offsets."""

    def fn(x, g):
        return F.rms_norm(x, (96,), g, 1e-5)

    return fn, [(far_apart(rnd(5, 96, dtype=F16), 0), rnd(96, dtype=F16))]


@case(kind="misaligned_view", source="https://github.com/pytorch/pytorch/issues/141891")
def product_called_later_with_misaligned_operands():
    """Shapes and strides never change, so nothing recompiles when the alignment does."""

    def fn(x, w, b):
        return torch.addmm(b, x, w).relu()

    def args(i, j, k):
        return (
            shifted(rnd(32, 64, dtype=F16), i),
            shifted(weight(64, 48, F16), j),
            shifted(rnd(48, dtype=F16), k),
        )

    return fn, [args(0, 0, 0), args(1, 0, 0), args(0, 3, 5), args(0, 0, 0)]


@case(kind="misaligned_view", source="https://github.com/pytorch/pytorch/issues/184563")
def operands_sliced_at_odd_offsets_inside_the_graph():
    """The graph's input is aligned; the slices that reach the kernel are not."""

    def fn(packed):
        q, k = packed[1:, 3:35], packed[:-1, 37:101:2]
        return q @ k.t(), packed[:, 5:69].sum(-1)

    return fn, [(rnd(33, 112, dtype=F16),)]


@case(kind="dynamic_shapes", source="https://github.com/fla-org/flash-linear-attention/issues/533")
def more_token_counts_than_the_recompile_limit():
    """Eleven lengths; three graphs are enough (first length, any length, length 1)."""

    def fn(x, w, b):
        return F.gelu(F.linear(F.layer_norm(x, (48,)), w, b))

    w, b = rnd(40, 48, std=0.15), rnd(40)
    return fn, [(rnd(2, t, 48), w, b) for t in (16, 17, 3, 64, 1, 65, 31, 100, 8, 129, 50)]


@case(kind="dynamic_shapes", source="https://github.com/pytorch/pytorch/pull/176653", dynamic=True)
def inner_dim_divides_the_tile_only_on_the_first_call():
    """Dropping the K mask, or promising divisibility by 16, needs a guard."""

    def fn(x, w):
        return (x @ w).tanh()

    sizes = ((32, 128, 64), (32, 127, 64), (45, 130, 19), (7, 3, 150))
    return fn, [(rnd(m, k), weight(k, n)) for m, k, n in sizes]


@case(kind="degenerate_dims", source="https://github.com/pytorch/pytorch/pull/106865")
def product_with_each_dim_empty_in_turn():
    """With K = 0 the output is not empty and the epilogue still has to run."""

    def fn(x, w, b):
        return (x @ w + b).sigmoid()

    sizes = ((6, 20, 9), (0, 20, 9), (6, 0, 9), (6, 20, 0))
    return fn, [(rnd(m, k), weight(k, n), rnd(n)) for m, k, n in sizes]


@case(kind="degenerate_dims")
def norms_of_one_element_rows_and_of_a_scalar():
    """A size-1 dim may carry any stride, and a 0-d tensor accepts dim=-1."""

    def fn(col, row, scalar):
        return col.softmax(-1), col.sum(-1), F.layer_norm(row, (40,)), scalar.sum(-1), scalar.softmax(-1)

    return fn, [(rnd(17, 9)[:, 4:5], rnd(3, 57)[1:2, :40], rnd())]


@case(kind="stride_zero", source="https://github.com/pytorch/pytorch/pull/179505")
def batched_product_of_expanded_operands():
    """The zero stride is on the batch, then on K, then on every dim."""

    def fn(a, b):
        return torch.bmm(a, b) + 1.0

    return fn, [
        (rnd(1, 20, 36).expand(5, 20, 36), rnd(5, 36, 28)),
        (rnd(5, 20, 1).expand(5, 20, 36), rnd(1, 36, 28).expand(5, 36, 28)),
        (rnd(5, 20, 36), rnd().expand(5, 36, 28)),
    ]


@case(kind="half_precision")
def half_mean_whose_sum_does_not_fit_in_half():
    """The sum is near 1e6 and float16 ends at 65504. Small terms would stall a float16 sum too."""

    def fn(big, small):
        return big.mean(-1), small.sum(-1)

    return fn, [(uni(40, 60, 2, 20_000, dtype=F16), uni(0.05, 0.15, 2, 20_000, dtype=F16))]


@case(kind="half_precision", source="https://github.com/pytorch/pytorch/issues/183605")
def half_norm_of_huge_and_tiny_rows():
    """The squares overflow float16 in one row and vanish in another, where eps would vanish too."""

    def fn(x, g):
        h = x.float()
        return (h * torch.rsqrt(h.square().mean(-1, keepdim=True) + 1e-10)).to(x.dtype) * g

    x = rnd(4, 150) * torch.tensor([[3000.0], [1.0], [1e-4], [0.0]], device=DEVICE)
    return fn, [(x.to(F16), uni(0.5, 1.5, 150, dtype=F16))]


@case(kind="int_bool", source="https://github.com/pytorch/pytorch/issues/191499")
def narrow_and_wide_integer_reductions():
    """int8 sums widen, ties go to the first index, and int64 must not pass through a float."""

    def fn(neg, wide):
        return neg.sum(-1), neg.amax(-1), (-neg).amin(-1), neg.argmax(-1), wide.sum(-1)

    return fn, [(ints(-120, -100, 6, 83, dtype=torch.int8), ints(0, 999, 3, 21) + 2**55)]


@case(kind="tf32", source="https://github.com/triton-lang/triton/issues/1800")
def signal_only_in_the_bits_that_tf32_drops():
    """Every x rounds to 1 in tf32 and each column of w sums to 0, so tf32 would return zeros."""

    def fn(x, w):
        return (x @ w) * 2.0**14

    half = ints(-2, 2, 32, 24, dtype=F32)
    return fn, [(1 + ints(0, 7, 40, 64, dtype=F32) * 2.0**-14, torch.cat([half, -half]))]


@case(kind="autocast", source="https://github.com/pytorch/pytorch/pull/181564")
def one_layer_under_each_autocast_dtype():
    """The output dtype follows the autocast dtype in force at each call."""

    def fn(x, w, b, low):
        with torch.autocast(x.device.type, dtype=low):
            return F.linear(x, w, b).relu()

    x, w, b = rnd(19, 56), rnd(35, 56, std=0.15), rnd(35)
    return fn, [(x, w, b, F16), (x, w, b, BF16), (x, w, b, F16)]


@case(kind="mutation_alias", source="https://github.com/triton-lang/triton/issues/4544")
def running_total_updated_in_place_twice():
    """Trial launches by a tuner on the real buffer would add the product more than once."""

    def fn(total, x, w):
        return total.addmm_(x, w, beta=0.9).sum(-1)

    total = rnd(28, 36)
    return fn, [(total, rnd(28, 41), weight(41, 36)) for _ in range(2)]


@case(kind="mutation_alias", source="https://github.com/pytorch/torchdynamo/issues/2016")
def two_arguments_that_overlap_in_memory():
    """Scaling the first argument changes half of the second before the product reads it."""

    def fn(top, bottom, w):
        top.mul_(-2.0)
        return bottom @ w

    both = rnd(30, 32)
    return fn, [(both[:20], both[10:], weight(32, 17))]


@case(kind="backward", source="https://github.com/flagos-ai/FlagGems/issues/5392", grad=True)
def layer_norm_over_two_trailing_dims_of_a_4d_input():
    """The weight and bias gradients reduce over all of the leading dims."""

    def fn(x, g, b):
        return F.layer_norm(x, (5, 14), g, b)

    return fn, [(leaf(rnd(3, 7, 5, 14, mean=1.0)), leaf(rnd(5, 14)), leaf(rnd(5, 14)))]


@case(kind="backward", source="https://github.com/pytorch/pytorch/issues/159469", grad=True)
def causal_attention_with_odd_sizes():
    """Transposed operands and -inf scores both reach the backward graph."""

    def fn(q, k, v, future):
        s = (q @ k.transpose(-1, -2) * 0.3).masked_fill(future, -INF)
        return s.softmax(-1) @ v

    q, k, v = (leaf(rnd(2, 3, 21, 10)) for _ in range(3))
    return fn, [(q, k, v, torch.ones(21, 21, dtype=torch.bool, device=DEVICE).triu(1))]


@case(kind="determinism", source="https://github.com/torch-spyre/torch-spyre/issues/3624")
def product_row_is_the_same_in_any_batch():
    """Splitting K only when M is small changes the order of the additions."""

    def fn(x, w):
        return x @ w

    x, w = rnd(130, 300), weight(300, 24)
    return fn, [(x[:m].clone(), w) for m in (130, 130, 1, 9)]


@case(kind="cache", source="https://github.com/pytorch/pytorch/pull/194658")
def regions_that_differ_only_in_a_constant_or_operand_order():
    """A kernel cache keyed on op names and shapes would reuse the wrong kernel."""

    def fn(x, w1, w2, w3, c, slope):
        return F.leaky_relu(x @ w1, slope) - c, F.leaky_relu(x @ w2, 0.5) - c, c - F.leaky_relu(x @ w3, 0.5)

    tensors = (rnd(16, 32), weight(32, 16), weight(32, 16), weight(32, 16), rnd(16, 16))
    return fn, [(*tensors, slope) for slope in (0.1, 0.8, 0.1)]


@case(kind="race", source="https://github.com/pytorch/pytorch/pull/190519")
def long_row_stored_in_one_pass_and_needed_in_the_next():
    """Reading the stored residual back under another layout needs a barrier."""

    def fn(x, skip):
        h = x.float() + skip
        return h, F.layer_norm(h, h.shape[-1:]).half()

    return fn, [(rnd(3, 40_000, dtype=F16), rnd(3, 40_000, mean=1.0)) for _ in range(2)]
