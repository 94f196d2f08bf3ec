"""Which index a package comes from. Every index and proxy here is one listener on loopback."""

import hashlib
import json
import os
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from support.wheels import build_wheel, no_index_settings
from warmgraph.service.schema.refusals import Refusal
from warmgraph.service.settings import Settings
from warmgraph.service.snapshots import installer
from warmgraph.service.snapshots.indexes import index_settings
from warmgraph.service.snapshots.layers import Layers
from warmgraph.service.state import State


class Index(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.path.startswith("/403"):
            return self.send_error(403)
        self.path = self.path.removeprefix("http://index.invalid")  # as a proxy is asked
        super().do_GET()

    def log_message(self, *_):
        pass


@pytest.fixture
def configure(tmp_path, monkeypatch):
    """Return a function that sets variables and files, with `{}` for the listener's address.

    `/1.0` has only leaf 1.0, and `/2.0` has leaf 2.0 and other 1.0.
    """
    for version in ("1.0", "2.0"):
        build_wheel(tmp_path / "index" / version / "leaf", "leaf", version)
    build_wheel(tmp_path / "index/2.0/other", "other", "1.0")
    handler = partial(Index, directory=tmp_path / "index")
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        address = f"http://127.0.0.1:{server.server_port}"

        def apply(variables, files=()):
            for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
                monkeypatch.delenv(name)
            for name in [name for name in os.environ if name.startswith("UV_")]:
                monkeypatch.delenv(name)
            # So that a setting that was missed could lead nowhere but to this listener.
            fenced = {"HTTPS_PROXY": address, "NO_PROXY": "127.0.0.1", "UV_HTTP_RETRIES": "0"}
            for name, value in (no_index_settings(tmp_path) | fenced | variables).items():
                monkeypatch.setenv(name, str(value).format(address, config=tmp_path / "config"))
            for name, text in dict(files).items():
                (path := tmp_path / "config" / name).parent.mkdir(parents=True)
                path.write_text(text.format(address))
            index_settings.cache_clear()

        yield apply
        server.shutdown()
    index_settings.cache_clear()


async def resolve(*requirements):
    return dict(await installer.resolve(Settings().python, requirements))


def test_neither_pip_nor_uv_is_given_destinations_secrets(configure, tmp_path):
    seen = tmp_path / "config/seen"
    spy = f"import os; print(*os.environ, file=open({str(seen)!r}, 'a'), flush=True)"
    variables = {"WARMGRAPH_SECRET_API": "hidden", "OTHER": "shown", "PYTHONPATH": "{config}/site"}
    configure(variables, {"site/sitecustomize.py": spy})
    for names in (index_settings().env, seen.read_text().split()):
        assert "OTHER" in names and "WARMGRAPH_SECRET_API" not in names


async def test_the_index_outranks_the_extra_ones(configure):
    configure({"PIP_INDEX_URL": "{}/1.0", "PIP_EXTRA_INDEX_URL": "{0}/2.0 {0}/403"})
    assert await resolve("leaf", "other") == {"leaf": "1.0", "other": "1.0"}


@pytest.mark.parametrize(
    ("variables", "files"),
    [
        ({"UV_EXTRA_INDEX_URL": "{}/1.0"}, {}),
        ({}, {"uv/uv.toml": '[[index]]\nurl = "{}/1.0"'}),
    ],
    ids=["uv's variable", "uv's file"],
)
@pytest.mark.slow
async def test_an_extra_index_of_uvs_does_not_bring_back_the_public_one(
    configure, variables, files
):
    configure({"PIP_INDEX_URL": "{}/2.0"} | variables, files)
    assert await resolve("leaf", "other") == {"leaf": "1.0", "other": "1.0"}


@pytest.mark.parametrize(
    ("variables", "files"),
    [
        ({"PIP_INDEX_URL": "{}/1.0"}, {"uv/uv.toml": "concurrent-downloads = 2"}),
        ({"PIP_EXTRA_INDEX_URL": "{}/1.0"}, {}),
        (
            {"PIP_CONFIG_FILE": "", "XDG_CONFIG_DIRS": "{config}/all"},
            {"all/pip/pip.conf": "[global]\nquiet = 1\n[install]\nindex_url = {}/1.0"},
        ),
        ({"PIP_INDEX_URL": "http://index.invalid/1.0", "PIP_PROXY": "{}"}, {}),
        ({"PIP_INDEX_URL": "{}/2.0", "UV_DEFAULT_INDEX": "{}/1.0"}, {}),
        ({"PIP_INDEX_URL": "{}/2.0"}, {"uv/uv.toml": '[[index]]\nurl = "{}/1.0"\ndefault = true'}),
    ],
    ids=["pip's variable", "an extra", "pip's file", "pip's proxy", "uv's variable", "uv's file"],
)
@pytest.mark.slow
async def test_the_operators_index_is_used(configure, variables, files):
    configure(variables, files)
    assert await resolve("leaf") == {"leaf": "1.0"}


@pytest.mark.parametrize(
    ("variables", "files"),
    [
        ({"PIP_INDEX_URL": "{}/403", "PIP_EXTRA_INDEX_URL": "{}/2.0"}, {}),
        ({"PIP_CONFIG_FILE": ""}, {"pip/pip.conf": "index-url = {}/1.0"}),
    ],
    ids=["access is denied", "pip's file is broken"],
)
@pytest.mark.slow
async def test_no_other_index_stands_in_for_one_that_cannot_be_used(configure, variables, files):
    configure(variables, files)
    with pytest.raises(Refusal) as refused:
        await resolve("leaf")
    assert refused.value.code == "index_unreachable"


async def test_an_installer_that_is_killed_before_it_reads_is_a_503(tmp_path, monkeypatch):
    (dying := tmp_path / "uv").write_text("#!/bin/sh\nkill -9 $$\n")
    dying.chmod(0o755)
    monkeypatch.setattr(installer, "find_uv_bin", lambda: str(dying))
    monkeypatch.setattr(installer, "index_settings", lambda: SimpleNamespace(env={}, flags=[]))
    with pytest.raises(Refusal) as refused:
        await resolve(*["leaf"] * 50_000)
    assert (refused.value.status, refused.value.code) == (503, "installer_lost")


def test_a_resolution_is_for_one_python_and_an_older_one_for_the_first_to_ask(tmp_path):
    state = State(tmp_path)
    older = hashlib.sha256(b'["leaf"]').hexdigest()[:24]
    state.write(f"resolutions/{older}.json", json.dumps({"resolved": [["leaf", "1.0"]]}).encode())

    def resolved_for(release):
        guests = SimpleNamespace(interpreter=SimpleNamespace(release=release))
        return Layers(Settings(), state, guests).already_resolved(["leaf"])

    pins = (("leaf", "1.0"),)
    assert [resolved_for([3, minor]) for minor in (12, 11, 12)] == [pins, None, pins]
    state.close()
