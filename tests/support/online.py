"""Destinations for a service's tests. Each has a :connectTo, so the service resolves no name."""

from warmgraph.kg import shipped_text

from .destinations import NO_OWN_PROXY, Authority, Site

SECRET = "Bearer s3cret-value"
# `get(url)` gives the body, or else the error's text.
GET = """
import os, urllib.request
def get(url):
    try:
        return urllib.request.urlopen(url, timeout=60).read().decode()
    except OSError as error:
        return str(error)
"""


class Internet:
    """A TLS server and a plain one, with the Turtle and the variables that grant them."""

    def __init__(self, stack, folder):
        self.authority = Authority(folder)
        self.files = folder / "files"
        self.secure = stack.enter_context(
            Site(self.authority.server_context("api.test"), self.files)
        )
        self.plain = stack.enter_context(Site())
        self.env = NO_OWN_PROXY | {
            "SSL_CERT_FILE": self.authority.path,
            "WARMGRAPH_SECRET_API": SECRET,
        }
        self.turtle = f"""
:api a :Destination ; :name "api" ; :origin "https://api.test" ;
    :connectTo "{self.secure.address}" ; :header "Authorization" ; :secret "api" .
:stock a :Destination ; :name "stock" ; :origin "http://stock.test" ;
    :connectTo "{self.plain.address}" .
:unset a :Destination ; :name "unset" ; :origin "http://unset.test" ;
    :connectTo "{self.plain.address}" ; :header "X-Key" ; :secret "unset" .
:online a :Policy ; :name "online" ; :requires :Confined, :NativeRuntime ;
    :mayReach :api, :stock, :unset .
"""
        self.ontology = shipped_text() + self.turtle


def check_way_out(service, internet):
    """Runs, workspaces, commands and setup code reach what policy `online` grants, and no more."""
    client = service.client
    code = f"""{GET}
unread = urllib.request.urlopen("http://stock.test/bytes/30000000")
print(get("https://api.test/"), get(os.environ["WARMGRAPH_DESTINATION_API"]))
print(len(get("http://stock.test/bytes/1000000")), get("http://other.test/")[:14])
print(urllib.request.urlopen("http://stock.test/", b"x" * 1000000).status)
unread.close()
"""

    def check(result):
        assert result.stdout == "hello hello\n1000000 HTTP Error 403\n200\n", result
        assert result.reached == ["stock", "api"]
        assert [each["host"] for each in result.refused] == ["other.test:80"]
        assert internet.secure.seen[-1].headers["Authorization"] == SECRET
        assert len(internet.plain.seen[-1].body) == 1_000_000
        return result.rung

    rung = check(client.execute(code, policy="online", timeout_s=120))
    with client.workspace(policy="online") as workspace:
        check(workspace.run(["python", "-c", code], timeout_s=120))
        check(workspace.execute(code, timeout_s=120))
    setup = f"{GET}FETCHED = get('http://stock.test/')"
    snapshot = client.create_snapshot(setup=setup, policy="online")["id"]
    assert client.execute("FETCHED", snapshot=snapshot).result == "'hello'"
    client.delete_snapshot(snapshot)
    return rung


def rung_with_way_out(service, internet, capability):
    """Checks the way out where a capability leads, and returns that rung. The edit is undone."""
    before = service.client.ontology().text
    service.client.apply_ontology(f"{before}{internet.turtle}:online :requires :{capability} .")
    rung = check_way_out(service, internet)
    service.client.apply_ontology(before)
    return rung
