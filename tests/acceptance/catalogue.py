"""The programs by name, and what is expected of each."""

import pytest

from tests.acceptance import programs
from tests.acceptance.cases import Case

CASES = {name: value for name, value in vars(programs).items() if isinstance(value, Case)}

# Every other program has to launch a kernel of ours.
WITHOUT_MATMUL = {
    "half_mean_whose_sum_does_not_fit_in_half",
    "half_norm_of_huge_and_tiny_rows",
    "layer_norm_of_off_centre_rows_just_past_a_power_of_two",
    "layer_norm_over_two_trailing_dims_of_a_4d_input",
    "long_row_stored_in_one_pass_and_needed_in_the_next",
    "long_softmax_rows_that_start_with_minus_infinity",
    "narrow_and_wide_integer_reductions",
    "norms_of_one_element_rows_and_of_a_scalar",
    "row_norm_whose_last_row_is_past_int32",
    "rows_that_are_wholly_masked_or_hold_plus_infinity",
    "softmax_with_an_enormous_negative_scale",
}

# These lean hardest on what differs between releases of torch and Triton.
_CORE = {
    "causal_attention_with_odd_sizes",
    "inner_dim_divides_the_tile_only_on_the_first_call",
    "one_layer_under_each_autocast_dtype",
    "product_called_later_with_misaligned_operands",
    "running_total_updated_in_place_twice",
}

each_program = pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.core] if name in _CORE else []) for name in CASES]
)
