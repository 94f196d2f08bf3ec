"""OSV records for tests."""


def affected(name, *events, kind="ECOSYSTEM", ecosystem="PyPI", versions=()):
    """Each event is written as "introduced 1.0"."""
    timeline = [dict([event.split()]) for event in events]
    return {
        "package": {"ecosystem": ecosystem, "name": name},
        "ranges": [{"type": kind, "events": timeline}] if events else [],
        "versions": list(versions),
    }


def record(*packages, id="x_TEST-1", modified="2026-01-02T00:00:00Z", **more):
    return {"id": id, "modified": modified, "affected": list(packages), **more}
