"""A workspace's commands and files over plain HTTP."""

import io
import tarfile

from .agents import taken


def post_command(space, command, **fields):
    return space.host.http.post(f"{space.path}/commands", json={"command": command, **fields})


def run(space, command, **fields):
    return taken(post_command(space, command, **fields))


def output(space, command, **fields):
    reply = run(space, command, **fields)
    assert reply["status"] == "ok", reply
    return reply["stdout"]


class Background:
    def __init__(self, space, command, **fields):
        self.http = space.host.http
        self.id = run(space, command, background=True, **fields)["id"]
        self.path = f"{space.path}/commands/{self.id}"

    def look(self, **params):
        return taken(self.http.get(self.path, params=params))

    def wait(self):
        reply = self.look(wait_s=60)
        assert reply["state"] == "ended", reply
        return reply

    def post(self, what, **request):
        return self.http.post(f"{self.path}/{what}", **request)


def call(space, method, route, content=None, **params):
    return space.host.http.request(method, f"{space.path}/{route}", content=content, params=params)


def tar(*members, mode="w"):
    """Each member is a name and its bytes, or a name and a dict of TarInfo's fields."""
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode=mode) as archive:
        for name, what in members:
            member = tarfile.TarInfo(name)
            fields = {"data": what} if isinstance(what, bytes) else dict(what)
            data = fields.pop("data", b"")
            for field, value in {"size": len(data), **fields}.items():
                setattr(member, field, value)
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()
