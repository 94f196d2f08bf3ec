"""What the service keeps of a workspace that has ended."""

import subprocess
import sys

import pytest

# In a process of its own, since only an embedded service's objects can be counted.
PROGRAM = """
import gc, time
from warmgraph.client import WarmgraphError
from warmgraph.service.embedded import embedded_client
from warmgraph.service.workspaces.workspace import Workspace

def held():
    gc.collect()
    return {each.id for each in gc.get_objects() if type(each) is Workspace}

with embedded_client(packages=False) as wg:
    ended = [wg.workspace() for _ in range(5)]
    for each in ended:
        each.close()
    with wg.workspace() as kept:
        kept.execute("pass")
        deadline = time.monotonic() + 30
        while held() != {kept.id} and time.monotonic() < deadline:
            time.sleep(0.05)  # a save that is under way holds its workspace, and a copy of it
        print(held() == {kept.id})
    try:
        ended[0].execute("pass")
    except WarmgraphError as error:
        print(error.code)
"""


@pytest.mark.slow
def test_only_the_reason_is_kept(tmp_path):
    program = f"import os; os.environ['WARMGRAPH_STATE_DIR'] = {str(tmp_path)!r}\n{PROGRAM}"
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed.split() == ["True", "workspace_ended"]
