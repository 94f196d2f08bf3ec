"""Points E2B's SDKs at a service on loopback, and at nothing else."""

import os


def point_sdk_at(service, monkeypatch):
    for name in list(os.environ):
        if name.startswith("E2B_") or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("E2B_API_URL", f"{service.url}/e2b")
    monkeypatch.setenv("E2B_SANDBOX_URL", f"{service.url}/e2b")
    monkeypatch.setenv("E2B_DOMAIN", "localhost")
    monkeypatch.setenv("E2B_API_KEY", service.token)
