"""Turn grown regions into priced proposals, for `decision.py` to accept or decline."""
