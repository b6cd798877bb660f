"""The one table of margins: how much of Inductor's predicted time a change of ours may take.

Both sides are predictions, and the margin holds all the doubt about them.
"""

from dataclasses import dataclass

from schedules.target import Target
from schedules.times import Bound

_DOUBT_US = 0.5
"""How much the library's fixed cost varies with the shape. A share of a short launch cannot cover it."""
_UNFITTED_SHARE = 0.9
"""A further factor, for a GPU whose constants are borrowed."""


@dataclass(frozen=True)
class Margin:
    share: float = 1
    library_lead: float = 0
    """Ours must still win where the library beats its prediction, by this much of its recorded lead."""

    def allowed_us(self, inductors_us: float, target: Target) -> float:
        if not self.library_lead:
            return self.share * inductors_us
        share = min(self.share, 1 - self.library_lead * target.rates.library_lead_share)
        return share * (1 if target.fitted else _UNFITTED_SHARE) * inductors_us - _DOUBT_US


LEVEL = Margin()
"""Both sides are priced by the same terms or were measured, or the gain is a launch, which is sure."""
FUSED = {"compute": Margin(library_lead=1), "memory": Margin(library_lead=0.5), "launch": LEVEL}
"""By our kernel's bound. Where that is memory, the library has less room to beat its prediction."""
BARE = {"compute": Margin(0.8, library_lead=1), "memory": Margin(0.9, library_lead=0.5), "launch": LEVEL}
"""Nothing is fused, so all of the gain is the model's word against a tuned kernel."""
NESTED = Margin(0.9)
"""The constants of nested products are guesses, so they have to win clearly."""
NOISE = Margin(1.02)
"""We are charged for something that Inductor's side may well pay too: a reread from L2, or groups of rows."""
SPARES_MEMORY = Margin(1.1)
"""A product that outgrows L2 is likely the call's largest tensor, and is then never stored."""
AT_LARGE_SIZES = Margin(1.1)
"""What a graph with dynamic sizes may lose at large ones, for a gain at those that it was traced with."""

# Between plans of ours, or two of the library's
COPY = Margin(1 / 1.1)
"""A padded copy costs memory too."""
SPLIT_K = Margin(1 / 1.3)
"""So do partial sums. The model is also known to overprice a few blocks with a long K, the split's rival."""
SPLIT_KEYS = Margin(1 / 1.1)
FEWER_LAUNCHES = Margin(1.05)
"""Between two plans that are this close, the one with fewer launches, or less to store, is taken."""


def of_a_matmul(bound: Bound, fuses: bool) -> Margin:
    return (FUSED if fuses else BARE)[bound]
