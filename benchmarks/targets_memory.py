"""The memory of many live children of the pandas snapshot, against a few separate interpreters."""

from . import BenchmarkError
from .census import guests_pss, separate_pss, when_idle
from .launch import execute, running_service
from .light_client import LightClient
from .snippets import SNIPPETS

_SNIPPET = SNIPPETS["pandas"]

LEGEND = """\
Memory: PSS. Each child is an open workspace that has run the pandas snippet, and every process
  under the service counts, wardens and parents too, but not the service itself. The interpreters
  have only imported pandas. The two sides are alive at different times, and so share no pages."""


def mib(children: int, interpreters: int) -> dict[str, float]:
    separate = separate_pss(["import pandas"] * interpreters)
    with running_service() as service, service.connect() as client:
        workspaces = [_live_child(client) for _ in range(children)]
        when_idle(service)
        guests = guests_pss(service)
        for at in workspaces:
            execute(client, "assert ran", at)  # One that had been ended would have weighed nothing.
    return {
        f"{interpreters} interpreters with pandas": separate / 2**20,
        f"{children} live children of pandas": guests / 2**20,
    }


def _live_child(client: LightClient) -> str:
    status, _, reply = client.post("/workspaces", {"imports": _SNIPPET.preload})
    if status >= 300:
        raise BenchmarkError(f"A workspace did not open: {reply}")
    at = f"/workspaces/{reply['id']}"
    if (output := execute(client, f"{_SNIPPET.code}ran = True", at)["stdout"]) != _SNIPPET.output:
        raise BenchmarkError(f"A workspace printed {output!r}, not {_SNIPPET.output!r}.")
    return at
