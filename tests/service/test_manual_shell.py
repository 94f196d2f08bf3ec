"""The manual's shell examples run as written, but for the port and what they would install."""

import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
from support.needs import lacking
from support.services import WARMGRAPH, RunningService, clean_environment

BLOCKS = {
    f"{page.stem} {number}": block
    for page in sorted(Path(__file__).parents[2].glob("docs/*.md"))
    for number, block in enumerate(re.findall(r"^```sh\n(.*?)^```", page.read_text(), re.M | re.S))
}
PRINTS = {
    "api 0": '"stdout":"42\\n"',
    "callbacks 0": "3\n",
    "cli 1": "script\n42\n2\n",
    "monty 0": "42\n",
    "snapshots 0": "19\n",
    "sparql 0": "pandas",
    "teams 0": "wg_",
}
NOT_RUN = {
    "callbacks 1": "needs a model's endpoint",
    "cli 0": "names the reader's own paths",
    "skills 0": "names the reader's own paths",
    "container 0": "pulls an image",
    **{f"deployment {number}": "changes the machine" for number in range(4)},
    "qemu 0": "changes the machine",
    "scaling 0": "needs several machines",
    "settings 0": "only starts a service",
    "smolagents 0": "only starts a service",
    "sandbox-fusion 0": "only sets a variable",
    "wasm 0": "builds the component",
    **dict.fromkeys(("firecracker 0", "rungs 0", "same-as-python 0"), "runs these tests"),
}
THE_READERS_FILES = {
    "script.py": "print('script')",
    "names.txt": "b\na\n",
    "count.py": "import sys; print(len(sys.stdin.readlines()))",
    "report.py": "import shutil; shutil.copy('sales.csv', 'sales.png')",
    "sales.csv": "1\n",
    "rates.csv": "de,19\n",
    "mine.rq": "ASK {}",
}


def test_each_example_is_run_or_has_a_reason():
    assert sorted(BLOCKS) == sorted([*PRINTS, *NOT_RUN])


@pytest.mark.parametrize("name", PRINTS)
def test_shell_example_runs(name, tmp_path):
    def shell(script, **variables):
        path = f"{Path(WARMGRAPH).parent}{os.pathsep}{os.environ['PATH']}"
        env = clean_environment(PATH=path, **variables)
        options = {"cwd": tmp_path, "env": env, "stdin": subprocess.DEVNULL, "text": True}
        return subprocess.check_output(["bash", "-ec", script], **options)

    if "curl " in BLOCKS[name] and not shutil.which("curl"):
        lacking("curl is not installed")
    for file, text in THE_READERS_FILES.items():
        (tmp_path / file).write_text(text)
    script = re.sub(r"^pip install .*\n", "", BLOCKS[name])
    parts = re.split(r"^warmgraph serve(.*)&\n", script, flags=re.M)
    before, flags, after = parts if len(parts) > 1 else ("", "", script)
    shell(before)
    flags = [tmp_path / each if each.endswith(".py") else each for each in shlex.split(flags)]
    with RunningService(*flags) as service:
        after = after.replace("http://127.0.0.1:8765", service.url)
        assert PRINTS[name] in shell(after, WARMGRAPH_STATE_DIR=service.state_dir)
