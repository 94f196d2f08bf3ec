"""How the client finds the service and its token."""

import shutil
import subprocess
import sys

import pytest
from warmgraph.client import AsyncClient, Client, Unreachable, discovery
from warmgraph.client.discovery import find_token, find_url, state_dir


def test_state_dir_prefers_argument_then_variable_then_xdg_then_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("XDG_STATE_HOME")
    assert state_dir() == tmp_path / ".local/state/warmgraph"
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "xdg"))
    assert state_dir() == tmp_path / "xdg/warmgraph"
    monkeypatch.setenv("WARMGRAPH_STATE_DIR", str(tmp_path / "variable"))
    assert state_dir() == tmp_path / "variable"
    assert state_dir("~/argument") == tmp_path / "argument"


@pytest.mark.parametrize("xdg_home", ["", "relative/path"])
def test_empty_or_relative_xdg_home_is_ignored(xdg_home, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_STATE_HOME", xdg_home)
    assert state_dir() == tmp_path / ".local/state/warmgraph"


def test_url_prefers_arguments_then_variable_then_file_then_default(monkeypatch, tmp_path):
    assert find_url(state_dir=tmp_path) == "http://127.0.0.1:8765"
    (tmp_path / "url").write_text("http://file.invalid\n")
    assert find_url(state_dir=tmp_path) == "http://file.invalid"
    monkeypatch.setenv("WARMGRAPH_URL", "http://variable.invalid/")
    assert find_url(state_dir=tmp_path) == "http://file.invalid"
    monkeypatch.setenv("WARMGRAPH_STATE_DIR", str(tmp_path))
    assert find_url() == "http://variable.invalid"
    assert find_url("http://argument.invalid", tmp_path) == "http://argument.invalid"


def test_token_prefers_argument_then_variable_then_file(monkeypatch, tmp_path):
    assert find_token(state_dir=tmp_path) is None
    (tmp_path / "token").write_text("from-file\n")
    assert find_token(state_dir=tmp_path) == "from-file"
    monkeypatch.setenv("WARMGRAPH_TOKEN", "from-variable")
    assert find_token(state_dir=tmp_path) == "from-variable"
    assert find_token("from-argument", tmp_path) == "from-argument"


@pytest.mark.parametrize("content", [b"", b"\n", b"\xff\xfe"])
def test_empty_or_garbled_file_counts_as_absent(content, tmp_path):
    (tmp_path / "token").write_bytes(content)
    assert find_token(state_dir=tmp_path) is None


def test_discovery_and_errors_load_without_httpx():
    program = (
        "import sys, warmgraph.client.discovery\n"
        "from warmgraph.client import Refused, Result\n"
        "print('httpx' in sys.modules)\n"
        "from warmgraph.client import Client\n"
        "print('httpx' in sys.modules, 'websockets' in sys.modules)\n"
    )
    loaded = subprocess.check_output([sys.executable, "-c", program]).split()
    assert loaded == [b"False", b"True", b"False"]


def test_state_directory_alone_leads_to_the_service(service, monkeypatch):
    monkeypatch.setenv("WARMGRAPH_STATE_DIR", str(service.state_dir))
    assert find_url() == service.url
    with Client() as wg:
        assert wg.execute("print('found')").stdout == "found\n"


@pytest.mark.parametrize("left_out", ["nothing", "lock", "url"])
def test_a_copy_of_the_state_directory_does_not_lead_to_the_service(
    service, left_out, monkeypatch, tmp_path
):
    copy = tmp_path / "copy"
    copy.mkdir()
    for name in {"format", "lock", "token", "url"} - {left_out}:
        shutil.copy(service.state_dir / name, copy)
    monkeypatch.setattr(discovery, "DEFAULT_URL", service.url)
    monkeypatch.setenv("WARMGRAPH_STATE_DIR", str(copy))
    with pytest.raises(Unreachable, match="state directory"):
        Client()
    monkeypatch.setenv("WARMGRAPH_URL", service.url)
    with pytest.raises(Unreachable, match="state directory"):
        Client(state_dir=copy)


async def test_proxy_variables_do_not_divert_loopback_calls(service, dead_url, monkeypatch):
    for name in ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, dead_url)
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    with Client(service.url, service.token) as wg:
        assert wg.execute("pass").ok
        assert next(wg.stream("pass")).ok
    async with AsyncClient(service.url, service.token) as wg:
        assert (await wg.execute("pass")).ok
        assert (await anext(wg.stream("pass"))).ok
