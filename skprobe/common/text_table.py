"""Line up columns of text for a terminal."""

from collections.abc import Sequence
from itertools import zip_longest

from skprobe.messages import escaped


def text_table(rows: Sequence[Sequence[str]], align: str, least: Sequence[int] = (), gap: str = "  ") -> list[str]:
    """Return a line for each row. `align` has "<" or ">" for each column, and `least` gives their minimum widths."""
    rows = [[escaped(cell) for cell in row] for row in rows]
    longest = [max(map(len, column)) for column in zip(*rows, strict=True)]
    widths = map(max, zip_longest(longest, least, fillvalue=0))
    formats = [f"{side}{width}" for side, width in zip(align, widths, strict=True)]
    return [gap.join(map(format, row, formats)).rstrip() for row in rows]
