"""Writing to the terminal. `shortcut` imports this, so rich is imported only where it is used."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


def print_json(content: object) -> None:
    """Print a value as indented JSON."""
    print(json.dumps(content, indent=2))


def warn_unless_saved(reply: dict[str, object]) -> None:
    """Warn on stderr if a revocation's reply says that it is not yet on disk."""
    if not reply["saved"]:
        print(
            "The revocation holds, but the state directory cannot be written. The service saves "
            "it as soon as it can. A restart before then would undo it.",
            file=sys.stderr,
        )


def printable(text: str) -> str:
    """Escape control characters, so that a name cannot move the cursor or recolour a terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table, which is wrapped only on a terminal."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(h), overflow="fold") for h in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


@contextmanager
def progress(doing: str | None) -> Iterator[None]:
    """Show a spinner during the block, on a terminal only: a pipe gets only a run's stderr."""
    if doing and sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(doing)):
            yield
    else:
        yield
