"""A service builds and touches only what is needed."""

import shutil
import socket

import pytest
from support.needs import lacking
from support.rungs import ontology_text
from support.services import wait_for

QEMU = "qemu-system-x86_64"


@pytest.mark.slow
def test_nothing_is_built_until_it_is_asked_for(new_service, tmp_path):
    if not shutil.which(QEMU):
        lacking("QEMU is not installed")
    service = new_service(qemu=QEMU, env={"XDG_CACHE_HOME": tmp_path})
    assert service.execute("1").ok
    service.client.doctor()
    rungs = service.client.status()["rungs"]
    assert "not been probed" in rungs["qemu"]["detail"] and rungs["qemu"]["build"] is None
    assert "not built yet" in rungs["wasm"]["build"]
    assert not list(tmp_path.glob("warmgraph/qemu/*")) + list(tmp_path.glob("warmgraph/wasm/*"))

    service.execute("1", policy="light", requires=["FullLanguage"])
    assert "is being built" in service.client.status()["rungs"]["wasm"]["build"]
    with service.send("1", rung="qemu"):
        wait_for(lambda: "building the QEMU guest" in service.log(), "the build")
        assert "of 2" in service.client.status()["rungs"]["qemu"]["build"]


@pytest.mark.slow
def test_a_disabled_rung_is_not_swept(new_service, tmp_path):
    text = ontology_text().replace(":rank 18 ; :enabled true", ":rank 18 ; :enabled false")
    (ontology := tmp_path / "ontology.ttl").write_text(text)
    with socket.socket(socket.AF_UNIX) as engine:
        engine.bind(str(tmp_path / "e"))
        engine.listen()
        engine.setblocking(False)
        service = new_service("--ontology", ontology, env={"DOCKER_HOST": f"unix://{tmp_path}/e"})
        assert service.client.reap()["reaped"]["failures"] == {}
        with pytest.raises(BlockingIOError):
            engine.accept()
