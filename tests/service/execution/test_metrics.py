"""`/metrics`, as Prometheus's own parser reads it."""

import re

import pytest
from prometheus_client.parser import text_string_to_metric_families
from support.manual import page
from support.services import in_background, wait_for


def scraped(service):
    response = service.http.get("/metrics")
    assert response.headers["content-type"].startswith("text/plain; version=0.0.4")
    return {
        (sample.name.removeprefix("warmgraph_"), *sorted(sample.labels.values())): sample.value
        for family in text_string_to_metric_families(response.text)
        for sample in family.samples
    }


@pytest.mark.slow
def test_runs_the_queue_parents_and_evictions_are_counted(new_service):
    service = new_service(max_running=1)
    replies = [service.execute(code) for code in ("1", "1 / 0", "import numpy")]
    seen = scraped(service)
    assert [seen["runs_total", *sorted(("forkserver", s))] for s in ("ok", "error")] == [2, 1]
    assert (seen["warm_runs_total",], seen["warm_hit_ratio",]) == (2, pytest.approx(2 / 3))
    for phase in ("plan", "queue", "warm", "run", "total"):
        total_ms = sum(each.timings[f"{phase}_ms"] for each in replies)
        assert seen["phase_seconds_sum", phase] == pytest.approx(total_ms / 1000)
        assert seen["phase_seconds_bucket", "+Inf", phase] == 3
        for bound in ("0.0005", "0.01", "1.0"):
            within = sum(each.timings[f"{phase}_ms"] / 1000 <= float(bound) for each in replies)
            assert seen["phase_seconds_bucket", bound, phase] == within
    held = service.client.status()["memory"]["held_bytes"]
    assert (seen["parents", "forkserver"], seen["parent_memory_bytes", "forkserver"]) == (2, held)

    running, waiting = service.hold(), in_background(service.execute, "")
    wait_for(lambda: scraped(service)["queue_depth",] == 1, "the queue to show")
    assert scraped(service)["running",] == 1
    running.end()
    assert waiting.result(30).ok
    service.client.revoke("numpy")
    service.client.reap()
    seen = scraped(service)
    assert seen["evictions_total", "forkserver", "revoked"] == 1
    assert seen["evictions_total", "forkserver", "reaped"] >= 1
    assert seen["parents", "forkserver"] == 0

    manual = page("operations")
    names = re.findall(r"# TYPE warmgraph_(\w+)", service.http.get("/metrics").text)
    assert [name for name in names if f"`{name}`" not in manual and "_created" not in name] == []
