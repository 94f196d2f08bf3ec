"""Tables that read well in a terminal and paste into the docs as Markdown."""

import os
import platform
from collections.abc import Sequence

import psutil


def render(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """The first `text_columns` are aligned to the left, and the rest, figures, to the right."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]

    def line(cells: Sequence[str]) -> str:
        padded = (
            cell.ljust(width) if column < text_columns else cell.rjust(width)
            for column, (cell, width) in enumerate(zip(cells, widths, strict=True))
        )
        return f"| {' | '.join(padded)} |"

    rule = [
        "-" * width if column < text_columns else ":".rjust(width, "-")
        for column, width in enumerate(widths)
    ]
    return "\n".join(map(line, [header, rule, *rows]))


def cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def machine() -> str:
    """What a reader needs in order to compare these figures with their own."""
    memory_gib = psutil.virtual_memory().total / 2**30
    return (
        f"{cores()} cores, {memory_gib:.0f} GiB, {platform.machine()}, "
        f"{platform.system()} {platform.release()}, Python {platform.python_version()}"
    )
