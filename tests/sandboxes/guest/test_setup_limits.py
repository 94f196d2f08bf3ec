import pytest
from warmgraph.client import Refused


@pytest.mark.parametrize("cgroups", [1, 0], ids=["default", "watchdog"])
@pytest.mark.slow
def test_setup_code_has_limits_of_its_own(new_service, cgroups):
    client = new_service(setup_timeout_s=3, setup_memory_mb=128, cgroups=cgroups).client
    for setup, limit in (("pass", "Timeout"), ("held = b'x' * 2**28", "MemoryLimit")):
        with pytest.raises(Refused) as refusal:
            client.create_snapshot(setup=f"{setup}\nimport time; time.sleep(20)")
        assert (refusal.value.code, refusal.value.problem["error"]["type"]) == (
            "setup_failed",
            limit,
        )
        assert "WARMGRAPH_SETUP_" in refusal.value.fix and "(" not in refusal.value.detail


@pytest.mark.slow
def test_small_imports_fit_in_a_small_limit(new_service):
    client = new_service(setup_memory_mb=20, cgroups=0).client
    assert client.create_snapshot(imports=["wave"])["live"]
