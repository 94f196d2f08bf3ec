"""What the commands share: finding a service, reading flags, and printing."""

import json
import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any
from urllib.parse import urlsplit

import typer

from ...client import Client, Unreachable, WarmgraphError, discovery
from .inputs import read_bytes

StateDir = Annotated[
    Path | None, typer.Option("--state-dir", help="The service's state directory.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print the whole reply as JSON.")]


def given(flags: dict[str, Any]) -> dict[str, Any]:
    """A switch that is off was not given, and leaves the setting to its variable."""
    return {name: value for name, value in flags.items() if value is not False}


@contextmanager
def running_service(state_dir: Path | None) -> Iterator[Client | None]:
    """None if there is none. That is an error for one on another machine.

    So it is for a principal's token, since whatever stood in for the service would be the admin's.
    """
    is_principal = (discovery.find_token(state_dir=state_dir) or "").startswith(
        discovery.PRINCIPALS_PREFIX
    )
    announced = (discovery.state_dir(state_dir) / discovery.URL_FILE).exists()
    if announced or any(map(os.environ.get, ("WARMGRAPH_URL", "WARMGRAPH_TOKEN"))):
        with Client(state_dir=state_dir) as client:
            try:
                client.health()
            except Unreachable:
                host = urlsplit(discovery.find_url(state_dir=state_dir)).hostname
                if is_principal or host not in ("127.0.0.1", "localhost", "::1"):
                    raise
            else:
                yield client
                return
    yield None


@contextmanager
def any_service(state_dir: Path | None, caveat: str = "", **settings: Any) -> Iterator[Client]:
    """The running service, or else an embedded one."""
    with running_service(state_dir) as client:
        if client:
            yield client
            return
    from ..embedded import embedded_client

    if caveat:
        print(f"warmgraph: No service is running, so {caveat}.", file=sys.stderr)
    with embedded_client(state_dir=state_dir, **given(settings)) as client:
        yield client


@contextmanager
def progress(doing: str | None) -> Iterator[None]:
    """On a terminal only, so that a snippet's stderr is all that a pipe gets."""
    if doing and sys.stderr.isatty():
        from rich.console import Console
        from rich.text import Text

        with Console(stderr=True).status(Text(doing)):
            yield
    else:
        yield


def pairs(texts: Iterable[str] | None, flag: str) -> dict[str, str]:
    found = {}
    for text in texts or ():
        name, has_value, value = text.partition("=")
        if not has_value:
            raise WarmgraphError(f"{flag} {text!r} has no value.", "Write it as NAME=VALUE.")
        found[name] = value
    return found


def files_from(texts: Iterable[str] | None) -> dict[str, bytes]:
    """`PATH` keeps a relative path, and `NAME=PATH` gives the file another."""
    files = {}
    for text in texts or ():
        name, is_renamed, path = text.partition("=")
        if not is_renamed or os.path.exists(text):
            path = text
            is_inside = not os.path.isabs(path) and ".." not in Path(path).parts
            name = path if is_inside else os.path.basename(path)
        files[name] = read_bytes(Path(path))
    return files


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def printable(text: str) -> str:
    """A name must not be able to move the cursor or recolour the terminal."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    table = Table(*(Column(Text(h), overflow="fold") for h in headers), box=None, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)
