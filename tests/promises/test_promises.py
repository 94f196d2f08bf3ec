"""What a release has promised: its public names, and that its state directory opens whole."""

import shutil
from pathlib import Path

from promises import surface
from support.answers import refusal
from support.services import RunningService
from warmgraph.client import Client

PROMISED = set(surface.PROMISED.read_text().splitlines())
# Made for this directory alone, which holds its hash.
RESEARCH_TOKEN = "wg_of-the-stored-state"


def test_nothing_that_was_promised_is_gone():
    assert PROMISED - surface.present() == set()


def test_all_that_is_documented_is_promised():
    assert surface.documented() - PROMISED == set(), "run `python tests/promises/surface.py`"


def test_a_state_directory_of_format_1_opens_whole():
    service = RunningService()
    shutil.copytree(stored := Path(__file__).with_name("state-1"), service.state_dir)
    with service, Client(service.url, RESEARCH_TOKEN) as research:
        admin = service.client
        assert admin.ontology().text == (stored / "ontology_capability.ttl").read_text()
        ids = {each["id"] for each in admin.snapshots()}
        assert {path.stem for path in stored.glob("snapshots/*")} < ids
        assert admin.execute("RATE, open('d/data').read()", snapshot="leaf").result == "(19, 'é')"
        assert admin.snapshot("leaf")["policy"] == "careful"
        assert refusal(admin.execute, "", snapshot="bad").code == "snapshot_revoked"
        assert research.execute("OWN", snapshot="leaf").result == "1"
        assert research.whoami()["quotas"]["maxConcurrent"] == 8
        assert "no history was kept then" in admin.query("recent")["warnings"][0]
        assert "damaged" not in service.log()
