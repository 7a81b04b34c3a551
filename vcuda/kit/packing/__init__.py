"""Making the one file, and the parts of it that stand in for an installation."""
