"""The manual's pages and fenced blocks, and a shell to run them in.

A comment on the line above a block says how it is tested:

    <!-- example: NAME -->    a test reads it with `example("NAME")`
    <!-- not run: REASON -->  it is only parsed

tests/docs/test_examples.py runs every block that has no such comment.
"""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from .needs import CHECKOUT
from .services import WARMGRAPH, clean_environment

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
_HEADING_OR_BLOCK = re.compile(
    r"^#+ (?P<heading>[^\n]*)"
    r"|(?:^<!-- (?:example: (?P<name>[\w-]+)|not run: (?P<reason>[^\n]+)) -->\n)?"
    r"^[ >]*(?P<fence>`{3,}|~{3,}) *(?P<language>\w*)[^\n]*\n(?P<text>.*?)(?:^[ >]*(?P=fence)|\Z)",
    re.M | re.S,
)
_INSTALLS = re.compile(r"^(?:pip install|sudo apt install|python3 -m venv) .*\n", re.M)


@dataclass(frozen=True)
class Block:
    page: str
    heading: str
    language: str
    text: str
    name: str | None
    reason_not_run: str | None

    def __str__(self):
        return f"{self.page}#{anchor(self.heading)}"


def anchor(heading):
    """The fragment that links to a heading, as GitHub makes it."""
    return re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")


def blocks_of(page_name, text):
    heading = ""
    for found in _HEADING_OR_BLOCK.finditer(text):
        if found["fence"]:
            yield Block(page_name, heading, *found.group("language", "text", "name", "reason"))
        else:
            heading = found["heading"]


def anchors_of(text):
    headings = (found["heading"] for found in _HEADING_OR_BLOCK.finditer(text))
    return {anchor(heading) for heading in headings if heading}


BLOCKS = [block for path in PAGES for block in blocks_of(path.stem, path.read_text())]


def page(name):
    """The text of the page NAME.md, whichever folder it is in."""
    (path,) = (each for each in PAGES if each.stem == name)
    return path.read_text()


def example(name):
    """The text of the block under `<!-- example: NAME -->`, whichever page it is on."""
    (block,) = (each for each in BLOCKS if each.name == name)
    return block.text


def environment(service=None, **variables):
    """The environment of a reader who has `warmgraph` on PATH and this service running."""
    if service:
        variables["WARMGRAPH_STATE_DIR"] = service.state_dir
    path = f"{Path(WARMGRAPH).parent}{os.pathsep}{os.environ['PATH']}"
    return clean_environment(PATH=path, **variables)


def shell(script, folder, service=None, **options):
    """Run a script against the service, without its install lines, and return what it prints."""
    script = _INSTALLS.sub("", script)
    if service:
        script = script.replace("127.0.0.1:8765", service.url.removeprefix("http://"))
    options |= {"cwd": folder, "env": environment(service), "stdin": subprocess.DEVNULL}
    return subprocess.check_output(["bash", "-ec", script], text=True, **options)
