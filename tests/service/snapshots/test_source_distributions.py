"""Packages that have no wheel. Their index is a listener on loopback, with a password."""

import hashlib
import io
import tarfile
import threading
from base64 import b64encode
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support.answers import add_turtle, output, refusal
from support.services import RunningService
from support.wheels import build_wheel, no_index_settings

pytestmark = pytest.mark.slow

# It records in the module what it could do.
BACKEND = """
import socket, zipfile
def get_requires_for_build_wheel(settings=None): return ['late; python_version > "3"']
def could(action):
    try: action()
    except OSError: return False
    return True
def build_wheel(folder, settings=None, metadata=None):
    import tool, late
    did = could(lambda: open({outside!r}, 'w')), could(lambda: socket.create_connection({index!r}))
    stem = {stem!r}
    name, version = stem.split('-')
    with zipfile.ZipFile(f'{{folder}}/{{stem}}-py3-none-any.whl', 'w') as wheel:
        wheel.writestr(f'{{name}}.py', f'SAID = {{version, *did}}')
        about = f'Metadata-Version: 2.1\\nName: {{name}}\\nVersion: {{version}}\\n'
        wheel.writestr(f'{{stem}}.dist-info/METADATA', about)
        wheel.writestr(f'{{stem}}.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n')
        wheel.writestr(f'{{stem}}.dist-info/RECORD', '')
"""
PROJECT = '[build-system]\nrequires = ["tool"]\nbuild-backend = "backend"\nbackend-path = ["."]\n'


class PrivateIndex(SimpleHTTPRequestHandler):
    def do_GET(self):
        if self.headers["Authorization"] != f"Basic {b64encode(b'me:secret').decode()}":
            return self.send_error(401)
        super().do_GET()

    def log_message(self, *_):
        pass


class Index:
    def __init__(self, folder, port):
        self.folder, self.port, self.outside = folder, port, folder / "outside"

    def add_wheel(self, name, version, **options):
        build_wheel(self.folder / name, name, version, **options)

    def add_source(self, name, version, stem=None, project=PROJECT):
        stem, index = stem or f"{name}-{version}", ("127.0.0.1", self.port)
        backend = BACKEND.format(outside=str(self.outside), index=index, stem=stem)
        path = self.folder / name / f"{name}-{version}.tar.gz"
        path.parent.mkdir(exist_ok=True)
        with tarfile.open(path, "w:gz") as archive:
            for file, text in (("backend.py", backend), ("pyproject.toml", project)):
                member = tarfile.TarInfo(f"{name}-{version}/{file}")
                member.size = len(text)
                archive.addfile(member, io.BytesIO(text.encode()))
        return path


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    folder = tmp_path_factory.mktemp("index")
    handler = partial(PrivateIndex, directory=folder)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        index = Index(folder, server.server_port)
        for name in ("tool", "late"):
            index.add_wheel(name, "1.0")
        yield index
        server.shutdown()


@pytest.fixture(scope="module")
def service(index, tmp_path_factory):
    address = {"PIP_INDEX_URL": f"http://me:secret@127.0.0.1:{index.port}"}
    with RunningService(env=no_index_settings(tmp_path_factory.mktemp("uv")) | address) as started:
        yield started


def test_a_source_is_built_in_the_jail_with_no_network(service, index):
    for version in ("1.0", "2.0"):
        index.add_source("source", version)
    code = "import source; print(*source.SAID)"
    assert output(service, code, packages=["source"]) == "2.0 False False"
    assert not index.outside.exists()
    assert service.execute("import tool", packages=["source"]).status == "error"


def test_the_newest_version_is_chosen_though_its_dependency_has_no_wheel(service, index):
    for version in ("1.0", "2.0"):
        index.add_source("inner", version)
    index.add_wheel("outer", "1.0", requires=["tool"])
    index.add_wheel("outer", "2.0", requires=["inner<2"])
    made = service.client.create_snapshot(packages=["outer"])
    assert made["resolved"] == {"outer": "2.0", "inner": "1.0"}


def test_what_cannot_be_built_is_refused_with_the_reason(service, index):
    index.add_source("impostor", "1.0", stem="tool-9.0")
    index.add_source("broken", "1.0", project=PROJECT.replace('"backend"', '"absent"'))
    index.add_source("garbled", "1.0").write_bytes(b"not an archive")
    path = index.add_source("altered", "1.0")
    link = f'<a href="{path.name}#sha256={hashlib.sha256().hexdigest()}">{path.name}</a>'
    path.with_name("index.html").write_text(link)
    index.add_source("banned", "1.0")
    add_turtle(service, '[] a :PackageBan ; :requirement "banned" .')
    for name, code, said in [
        ("impostor", "packages_failed", "another package's"),
        ("broken", "packages_failed", "No module named 'absent'"),
        ("garbled", "packages_failed", "ReadError"),
        ("altered", "index_unreachable", "hash"),
        ("banned", "package_banned", "banned 1.0"),
    ]:
        refused = refusal(service.execute, "", packages=[name])
        assert refused.code == code and said in refused.detail
        assert not list(service.state_dir.glob(f"wheels/{name}*/*"))


def test_a_dependency_that_points_at_a_source_is_not_built(service, index, tmp_path):
    (tmp_path / "backend.py").write_text(f"open({str(index.outside)!r}, 'w')")
    (tmp_path / "pyproject.toml").write_text(PROJECT)
    index.add_wheel("pointer", "1.0", requires=[f"elsewhere @ {tmp_path.as_uri()}"])
    assert refusal(service.execute, "", packages=["pointer"]).code == "packages_failed"
    assert not index.outside.exists()
