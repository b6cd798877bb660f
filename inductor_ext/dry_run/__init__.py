"""For `explain` alone: take a call through Dynamo and Inductor with no GPU, and count what it would do."""
