"""What the backend does with a model, for people: `explain`, its table and its page."""
