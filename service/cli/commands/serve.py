"""`warmgraph serve`."""

import gc
from pathlib import Path
from typing import Annotated

from typer import Option

from ..connect import given
from ..flags import StateDir


def serve(
    host: Annotated[str | None, Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="Default: 8765. 0 takes a free one.")] = None,
    state_dir: StateDir = None,
    ontology: Annotated[Path | None, Option(help="Default: in the state directory.")] = None,
    python: Annotated[str | None, Option(help="The guests' interpreter. Default: ours.")] = None,
    mount: Annotated[list[Path] | None, Option(help="Show guests a path, read-only.")] = None,
    helpers: Annotated[
        str | None, Option(help="A module, or .py file, whose functions guests may call.")
    ] = None,
    skills: Annotated[list[Path] | None, Option(help="A directory of skill folders.")] = None,
    no_auth: Annotated[bool, Option("--no-auth", help="Ask for no token. Loopback only.")] = False,
    allow_unconfined: Annotated[
        bool, Option("--allow-unconfined", help="Let rungs with no jail run code.")
    ] = False,
    container_image: Annotated[
        str | None, Option(help="For the container rung. Default: the host's interpreter.")
    ] = None,
    log_format: Annotated[str | None, Option(help="text or json. Default: text.")] = None,
    audit_log: Annotated[Path | None, Option(help="Append who did what, as JSON Lines.")] = None,
    ray: Annotated[str | None, Option(help="Run code on this Ray cluster's nodes.")] = None,
    ray_label: Annotated[str | None, Option(help="Only on those with this KEY=VALUE.")] = None,
) -> None:
    """Run the service."""
    flags = given(locals())
    # What the imports make lives as long as the service. Collecting among it would take a fifth of
    # the CPU time of starting and stopping.
    gc.disable()
    from ... import logs, server
    from ...settings import Settings

    gc.freeze()
    gc.enable()
    settings = Settings.load(**flags)
    logs.configure(settings.log_format, settings.log_level)
    server.serve(settings)
