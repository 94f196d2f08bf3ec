"""Figures, and tables of them that read well in a terminal and paste into the docs as Markdown."""

import math
import os
import platform
from collections.abc import Mapping, Sequence

import psutil


def render(header: Sequence[str], rows: Sequence[Sequence[str]], text_columns: int = 1) -> str:
    """Return a Markdown table. The first `text_columns` align left, and the figures right."""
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


def ratio_rows(figures: Mapping[str, float], unit: str) -> list[list[str]]:
    """Return a table row for each figure: its name, its value, and its ratio to the first."""
    first = next(iter(figures.values()))
    return [
        [name, f"{figure(value)} {unit}", figure(value / first)] for name, value in figures.items()
    ]


def print_ratios(figures: Mapping[str, float], unit: str, legend: str) -> None:
    """Print a table of figures as multiples of the first, then the legend and the machine."""
    table = render(("", "figure", "x first row"), ratio_rows(figures, unit))
    print(table, legend, machine(), sep="\n\n")


def cores() -> int:
    """Return how many cores this process may use."""
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def machine() -> str:
    """Return a line about this machine, for readers who compare the figures with their own."""
    memory_gib = psutil.virtual_memory().total / 2**30
    return (
        f"{cores()} cores, {memory_gib:.0f} GiB, {platform.machine()}, "
        f"{platform.system()} {platform.release()}, Python {platform.python_version()}"
    )


def percentile(samples: Sequence[float], percent: float) -> float:
    """Return a percentile by nearest rank, so that it is a sample that was really observed."""
    rank = math.ceil(len(samples) * percent / 100)
    return sorted(samples)[max(rank, 1) - 1]


def figure(value: float) -> str:
    """Format a number to three significant digits, all that the noise allows, with no exponent."""
    decimals = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{max(decimals, 0)}f}"
