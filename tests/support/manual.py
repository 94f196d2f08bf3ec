"""The manual's fenced blocks, and a shell to run them in."""

import os
import re
import subprocess
from collections import Counter
from pathlib import Path

from .needs import CHECKOUT
from .services import WARMGRAPH, clean_environment

PAGES = sorted([*CHECKOUT.glob("*.md"), *CHECKOUT.glob("docs/**/*.md")])
_FENCED = re.compile(r"^[ >]*(`{3,}|~{3,}) *(\w*)[^\n]*\n(.*?)(?:^[ >]*\1|\Z)", re.M | re.S)
_INSTALLS = re.compile(r"^(?:pip|sudo apt) install .*\n", re.M)


def blocks_of(page, text):
    """By page, language and number among those of that language, as in "cli sh 0"."""
    found, counts = {}, Counter()
    for _, language, block in _FENCED.findall(text):
        found[f"{page} {language or 'plain'} {counts[language]}"] = block
        counts[language] += 1
    return found


BLOCKS = {
    name: block for page in PAGES for name, block in blocks_of(page.stem, page.read_text()).items()
}


def page(name):
    """The text of the page NAME.md, whichever folder it is in."""
    (path,) = (each for each in PAGES if each.stem == name)
    return path.read_text()


def example(name):
    """The text of the fenced block that follows `<!-- example: NAME -->`, on any page."""
    pattern = rf"<!-- example: {name} -->\n```\w+\n(.*?)^```"
    (text,) = (
        text for each in PAGES for text in re.findall(pattern, each.read_text(), re.M | re.S)
    )
    return text


def environment(service=None, **variables):
    """A reader's, who has `warmgraph` on PATH and this service running."""
    if service:
        variables["WARMGRAPH_STATE_DIR"] = service.state_dir
    path = f"{Path(WARMGRAPH).parent}{os.pathsep}{os.environ['PATH']}"
    return clean_environment(PATH=path, **variables)


def shell(script, folder, service=None, **options):
    """What it prints. It installs nothing, and the default address becomes the service's."""
    script = _INSTALLS.sub("", script)
    if service:
        script = script.replace("127.0.0.1:8765", service.url.removeprefix("http://"))
    options |= {"cwd": folder, "env": environment(service), "stdin": subprocess.DEVNULL}
    return subprocess.check_output(["bash", "-ec", script], text=True, **options)
