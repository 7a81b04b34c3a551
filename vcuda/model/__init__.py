"""Cards, and what pods ask of them. Pure Python, with no I/O."""
