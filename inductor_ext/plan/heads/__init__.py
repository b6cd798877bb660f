"""A head is a product whose rows are reduced, as logits are by a loss. It need never be stored whole."""
