"""The memory of many live children of the pandas snapshot, against a few separate interpreters."""

import argparse

from .. import BenchmarkError
from ..harness.census import guests_pss, separate_pss, when_idle
from ..harness.launch import execute, running_service
from ..harness.light_client import LightClient
from ..harness.report import print_ratios
from ..harness.snippets import SNIPPETS

_IMPORT, _SNIPPET = "import pandas", SNIPPETS["pandas"]

LEGEND = """\
PSS. Each child is an open workspace, and every process under the service counts, wardens
and parents too, but not the service itself. Both sides have run `import pandas`, and in the last
row the children have then run the pandas snippet. The two sides are alive at different times,
and so share no pages."""


def main(parser: argparse.ArgumentParser) -> None:
    """Weigh the interpreters and then the children, and print the table."""
    parser.add_argument("--quick", action="store_true", help="small sizes, to see that it works")
    children, interpreters = (10, 1) if parser.parse_args().quick else (100, 10)
    print_ratios(weigh(children, interpreters), "MiB", LEGEND)


def weigh(
    children: int, interpreters: int, user: str | None = None, after_the_snippet: bool = True
) -> dict[str, float]:
    """Return each row's MiB: the interpreters, the children, and those after the snippet."""
    pss = {f"{interpreters} interpreters with pandas": separate_pss([_IMPORT] * interpreters)}
    steps = [(f"{children} live children of pandas", _IMPORT, "")]
    if after_the_snippet:
        steps.append(("the same, after the pandas snippet", _SNIPPET.code, _SNIPPET.output))
    with running_service(user) as service, service.connect() as client:
        workspaces = [_live_child(client) for _ in range(children)]
        for name, code, output in steps:
            for at in workspaces:
                if (printed := execute(client, code, at)["stdout"]) != output:
                    raise BenchmarkError(f"A workspace printed {printed!r}, not {output!r}.")
            when_idle(service)
            pss[name] = guests_pss(service)
        for at in workspaces:
            execute(client, "pandas", at)  # One that had been ended would have weighed nothing.
    return {name: size / 2**20 for name, size in pss.items()}


def _live_child(client: LightClient) -> str:
    status, _, reply = client.post("/workspaces", {"imports": _SNIPPET.preload})
    if status >= 300:
        raise BenchmarkError(f"A workspace did not open: {reply}")
    return f"/workspaces/{reply['id']}"
