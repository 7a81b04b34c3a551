"""A part of a whole, drawn in a terminal."""

from rich.text import Text


def bar(part: float, whole: float, width: int, *, ascii_only: bool = False) -> Text:
    """Empty only if the part is nothing, and full only if it is all."""
    if part <= 0:
        filled = 0
    elif part >= whole:
        filled = width
    else:
        filled = min(max(round(width * part / whole), 1), width - 1)
    full, empty = "#." if ascii_only else "█░"
    return Text.assemble((full * filled, "green"), (empty * (width - filled), "dim"))
