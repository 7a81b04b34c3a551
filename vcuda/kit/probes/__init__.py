"""Functions that steps call in their processes, on the card. They need only the driver."""
