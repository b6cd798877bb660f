"""Read, check and migrate the files that describe targets."""
