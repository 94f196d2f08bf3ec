"""A coding agent's loop: upload a repository, test it, edit it, try its server, and take the diff.

The edit is written out here, where a model would propose it. It needs git, and a running service
whose jail has namespaces: `warmgraph serve`.
"""

import sys
import tempfile
from pathlib import Path

from warmgraph.client import Client, Output, WarmgraphError, Workspace

REPOSITORY = {
    "shop.py": """\
#!/usr/bin/env python3
from http.server import BaseHTTPRequestHandler, HTTPServer


def total(prices):
    return sum(prices[1:])


class Till(BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"%d" % total([int(each) for each in self.path[1:].split("/")]))


if __name__ == "__main__":
    server = HTTPServer(("127.0.0.1", 8000), Till)
    print("listening", flush=True)
    server.serve_forever()
""",
    "test_shop.py": """\
import unittest

from shop import total


class Total(unittest.TestCase):
    def test_every_price_counts(self):
        self.assertEqual(total([3, 4, 5]), 12)
""",
    ".gitignore": "__pycache__/\n",
}
PLACE = "/workspace/shop"
COMMIT = "git init -q && git add . && git -c user.name=agent -c user.email= commit -qm start"
ASK = """
from urllib.request import urlopen
print(urlopen("http://127.0.0.1:8000/3/4/5").read().decode())
"""


def upload_repository(ws: Workspace) -> None:
    """Write the repository to a local directory, as if it were checked out, and upload that."""
    with tempfile.TemporaryDirectory() as checkout:
        for name, text in REPOSITORY.items():
            Path(checkout, name).write_text(text)
        Path(checkout, "shop.py").chmod(0o755)
        ws.upload_directory(PLACE, checkout)
    committed = ws.run(COMMIT, cwd=PLACE)
    if not committed.ok:
        sys.exit(committed.stderr)


def run_tests(ws: Workspace) -> None:
    """Run the repository's tests, and print the last line of their report."""
    print("tests:", ws.run("python3 -m unittest", cwd=PLACE).stderr.splitlines()[-1])


def try_server(ws: Workspace) -> None:
    """Start the server in the background, call it from Python in the workspace, and end it."""
    server = ws.run(["./shop.py"], cwd=PLACE, background=True)
    for event in server.stream():
        if isinstance(event, Output) and "listening" in event.text:
            break
    print("server:", ws.execute(ASK).stdout, end="")
    server.kill()


def main() -> None:
    """Fix the repository in a workspace, and print the patch."""
    with Client() as wg, wg.workspace(requires=["Commands", "PrivatePaths", "Loopback"]) as ws:
        upload_repository(ws)
        run_tests(ws)
        source = ws.download(f"{PLACE}/shop.py").decode()
        ws.upload(f"{PLACE}/shop.py", source.replace("prices[1:]", "prices"))
        run_tests(ws)
        try_server(ws)
        print(ws.run("git add --intent-to-add . && git diff", cwd=PLACE).stdout, end="")


if __name__ == "__main__":
    try:
        main()
    except WarmgraphError as refusal:
        sys.exit(str(refusal))
