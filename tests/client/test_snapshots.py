"""Snapshots through the client, against the real service."""

import pytest
from warmgraph.client import Refused


def test_snapshot_is_found_by_name_and_by_id(wg):
    base = wg.snapshot("base")
    assert base["parent"] is None
    assert wg.snapshot(base["id"])["name"] == "base"
    assert base["id"] in [snapshot["id"] for snapshot in wg.snapshots()]


def test_snapshot_is_created_forked_traced_and_deleted(wg):
    made = wg.create_snapshot("client-rates", parent="base", imports=["csv"], setup="RATE = 0.19")

    result = wg.execute("print(RATE)", snapshot="client-rates")
    assert (result.stdout, result.snapshot) == ("0.19\n", made["id"])
    assert [each["name"] for each in wg.lineage(made["id"])["ancestors"]] == ["base"]

    wg.delete_snapshot("client-rates")
    assert made["id"] not in [snapshot["id"] for snapshot in wg.snapshots()]


def test_revoked_snapshot_runs_nothing(wg):
    made = wg.create_snapshot(setup="REVOKED_BY = 'the client tests'")
    wg.revoke(made["id"])
    with pytest.raises(Refused, match="revoked"):
        wg.execute("print(REVOKED_BY)", snapshot=made["id"])


@pytest.mark.parametrize("ref", ["base?x=1", "base#x", "%62ase", "..", ".", "é {\"'}"])
def test_ref_stays_text(ref, wg):
    with pytest.raises(Refused) as refusal:
        wg.snapshot(ref)
    assert refusal.value.status == 404


def test_empty_ref_does_not_become_the_list(wg):
    with pytest.raises(ValueError, match="empty"):
        wg.snapshot("")
