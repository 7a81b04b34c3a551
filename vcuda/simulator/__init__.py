"""The Python side of the simulated card: making a node, and the profiles of real cards."""
