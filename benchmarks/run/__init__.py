"""The machinery of a run: its jobs, its workers, and how each job is checked and timed."""
