"""Runs the commands of docs/bad-package.md. In what they should print, `...` is anything."""

import os
import re
import subprocess

from support.needs import CHECKOUT
from support.services import WARMGRAPH, clean_environment
from support.wheels import build_wheel, only_from

STEP = re.compile(r"^\$ (.*\n(?:    .*\n)*)((?:(?!\$ |```).*\n)*)", re.MULTILINE)


def squeezed(text):
    return "\n".join(" ".join(line.split()) for line in text.splitlines())


def test_the_page_is_what_happens(new_service, tmp_path):
    wheels = tmp_path / "wheels"
    for version in ("1.0", "1.1"):
        build_wheel(wheels, "leftpad", version)
        build_wheel(wheels, "invoicer", version, requires=[f"leftpad=={version}"])
    service = new_service(env=only_from(wheels))
    path = f"{os.path.dirname(WARMGRAPH)}:{os.environ['PATH']}"
    env = clean_environment(WARMGRAPH_STATE_DIR=service.state_dir, PATH=path)
    page = (CHECKOUT / "docs/operating" / "bad-package.md").read_text()
    steps = STEP.findall(page)
    assert len(steps) == page.count("\n$ ") > 0
    for command, shown in steps:
        done = subprocess.run(command, shell=True, env=env, cwd=tmp_path, capture_output=True)
        said = (done.stdout + done.stderr).decode()
        pattern = ".*".join(map(re.escape, squeezed(shown).split("...")))
        assert re.fullmatch(pattern, squeezed(said), re.DOTALL), f"{command}{said}"
        assert (done.returncode != 0) == (command.startswith("warmgraph run") and "banned" in shown)
