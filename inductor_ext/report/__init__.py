"""What the backend does with a model, for people: `explain` and the command line."""
