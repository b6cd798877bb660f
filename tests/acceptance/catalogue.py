"""The programs by name, and what is expected of each."""

import pytest

from tests.acceptance import programs
from tests.acceptance.cases import Case

CASES = {name: value for name, value in vars(programs).items() if isinstance(value, Case)}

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
