"""Each route of the service, described once and without I/O. Both clients send these."""

import warnings
from collections.abc import AsyncIterable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar, Unpack
from urllib.parse import quote

import httpx

from ..bodies import RunFields, SnapshotFields, WorkspaceFields, encode, to_json
from ..results import Ontology, Result

T = TypeVar("T")
Json = dict[str, Any]
Body = bytes | Iterable[bytes] | AsyncIterable[bytes]

JSON_BODY = {"Content-Type": "application/json"}
# CONSTRUCT and DESCRIBE answer with a graph, which has no results-JSON form.
_ANY_ANSWER = "application/sparql-results+json, text/turtle;q=0.9"


@dataclass(frozen=True)
class Call(Generic[T]):
    """One request, and how to read its reply."""

    method: str
    path: str
    read: Callable[[httpx.Response], T]
    body: Body | None = None
    headers: Mapping[str, str] = field(default_factory=dict)
    params: Mapping[str, str | int | float | bool] = field(default_factory=dict)
    # A queue or a warm-up takes a time that only the service knows, and it ends both itself.
    open_ended: bool = False


def execute(fields: Mapping[str, Any], workspace: str | None) -> Call[Result]:
    """Run a snippet, in a workspace if one is given."""
    path = "/execute" if workspace is None else f"{workspace_path(workspace)}/execute"
    return Call("POST", path, _result, encode(fields), JSON_BODY, open_ended=True)


def batch(body: bytes) -> Call[None]:
    """Run the items of a batch. The caller reads the reply as it comes."""
    return Call("POST", "/execute/batch", no_content, body, JSON_BODY, open_ended=True)


def plan(code: str, **fields: Unpack[RunFields]) -> Call[Json]:
    """Say where `execute` would run this, and why not elsewhere.

    Nothing is run. The reply has the `rung`, the `snapshot`, the `chain` of capable rungs and those
    `rejected`.
    """
    return Call("POST", "/plan", _json, encode({"code": code, **fields}), JSON_BODY)


def health() -> Call[Json]:
    """Ask whether the service is up. Needs no token."""
    return Call("GET", "/healthz", _json)


def status() -> Call[Json]:
    """Describe the `rungs`, and count the `pooled_parents` of each."""
    return _operation(action="status")


def warm(rung: str) -> Call[Json]:
    """Start a rung's first parent now, so that no run has to wait for it."""
    return _operation(action="warm", rung=rung)


def reap(idle_s: float = 0) -> Call[Json]:
    """Close the parents and pause the workspaces that have been idle this long; sweep orphans."""
    return _operation(action="reap", idle_s=idle_s)


def doctor() -> Call[Json]:
    """Have the service check its host and its rungs, and return those `checks`."""
    return Call("GET", "/doctor", _json)


def whoami() -> Call[Json]:
    """Describe the token's principal: its `name`, what it `may` do, its `policies` and `quotas`."""
    return Call("GET", "/whoami", _json)


def tokens() -> Call[list[Json]]:
    """List the principals' tokens, each with its `id`, `principal`, `state` and `expires`."""
    return Call("GET", "/tokens", _json)


def create_token(principal: str, expires_in_s: float | None = None) -> Call[str]:
    """Make a new token for a declared principal. It cannot be read again."""
    body = encode({"principal": principal, "expires_in_s": expires_in_s})
    return Call("POST", "/tokens", lambda response: response.json()["token"], body, JSON_BODY)


def revoke_token(principal: str, id: str) -> Call[Json]:
    """Revoke one of a principal's tokens, by the id that `tokens` or its own `whoami` gives.

    `saved` is false in the reply if the revocation holds, but is not yet on disk.
    """
    return Call("DELETE", f"/tokens/{segment(principal)}/{segment(id)}", _json)


def revoke_tokens(principal: str) -> Call[int]:
    """Revoke all of a principal's tokens, and return how many there were.

    Gives a RuntimeWarning if the revocation holds, but the service could not yet save it.
    """
    return Call("DELETE", f"/tokens/{segment(principal)}", _revoked_count)


def skills() -> Call[Json]:
    """List the service's `skills`, and the folders that it `skipped`."""
    return Call("GET", "/skills", _json)


def workspaces() -> Call[list[Json]]:
    """Describe every open workspace."""
    return Call("GET", "/workspaces", _json)


def open_workspace(fields: WorkspaceFields) -> Call[Json]:
    """Open a workspace."""
    return Call("POST", "/workspaces", _json, encode(fields), JSON_BODY, open_ended=True)


def workspace(id: str) -> Call[Json]:
    """Describe a workspace."""
    return Call("GET", workspace_path(id), _json)


def delete_workspace(id: str) -> Call[None]:
    """End a workspace."""
    return Call("DELETE", workspace_path(id), no_content)


def pause(id: str) -> Call[Json]:
    """Pause a workspace."""
    return Call("POST", f"{workspace_path(id)}/pause", _json, open_ended=True)


def rollback(id: str, snapshot: str) -> Call[Json]:
    """Take a workspace back to a branch point."""
    body = encode({"snapshot": snapshot})
    return Call("POST", f"{workspace_path(id)}/rollback", _json, body, JSON_BODY, open_ended=True)


def branch(id: str, count: int, allow_dropping: bool) -> Call[Json]:
    """Branch a workspace `count` times."""
    body = encode({"count": count} | ({"allow_dropping": True} if allow_dropping else {}))
    return Call("POST", f"{workspace_path(id)}/branch", _json, body, JSON_BODY, open_ended=True)


def snapshots() -> Call[list[Json]]:
    """List every snapshot."""
    return Call("GET", "/snapshots", _json)


def snapshot(ref: str) -> Call[Json]:
    """Describe the snapshot with this name or id."""
    return Call("GET", f"/snapshots/{segment(ref)}", _json)


def create_snapshot(name: str | None = None, **fields: Unpack[SnapshotFields]) -> Call[Json]:
    """Make a snapshot, or find the one with the same recipe, and describe it once it is warm.

    Args:
        name: What to call it, as in `execute(snapshot=name)`.
        parent: The name or id of the snapshot to build on.
        imports, packages: Modules to import, and requirements to install first.
        setup: Code to run once. Each run starts with the state that it leaves.
        files: Text or bytes to place in the work directory, by relative path.
        policy: The routing policy, whose requirements hold for every run on the snapshot.
    """
    body = encode({"name": name, **fields})
    return Call("POST", "/snapshots", _json, body, JSON_BODY, open_ended=True)


def lineage(ref: str) -> Call[Json]:
    """List a snapshot's `ancestors` and `descendants`, nearest first."""
    return Call("GET", f"/snapshots/{segment(ref)}/lineage", _json)


def sbom(ref: str) -> Call[Json]:
    """List every distribution that a run on a snapshot could import, as a CycloneDX document."""
    return Call("GET", f"/snapshots/{segment(ref)}/sbom", _json)


def warm_snapshot(ref: str) -> Call[Json]:
    """Start a warm parent for the snapshot with this name or id, if it has none."""
    return Call("POST", f"/snapshots/{segment(ref)}/warm", _json, open_ended=True)


def revoke(ref: str) -> Call[Any]:
    """Revoke a snapshot and all derived from it, ending their parents."""
    return Call("POST", f"/snapshots/{segment(ref)}/revoke", _json_or_text)


def reinstate(ref: str) -> Call[Json]:
    """Undo the revocation of a snapshot and its descendants."""
    return Call("POST", f"/snapshots/{segment(ref)}/reinstate", _json)


def delete_snapshot(ref: str) -> Call[None]:
    """Delete a snapshot from which nothing is derived."""
    return Call("DELETE", f"/snapshots/{segment(ref)}", no_content)


def sparql(query: str, accept: str = _ANY_ANSWER, **values: str | int | float | bool) -> Call[Any]:
    """Run a read-only SPARQL query, with `values` for its `$` variables.

    An answer in JSON comes back parsed, and others as text. If it may not be the whole truth, it
    has `warnings`: a key of the JSON, or an attribute of the text.
    """
    headers = {"Content-Type": "application/sparql-query", "Accept": accept}
    params = {f"${name}": value for name, value in values.items()}
    return Call("POST", "/sparql", _json_or_text, query.encode(), headers, params)


def queries() -> Call[Any]:
    """List the service's library of queries."""
    return Call("GET", "/queries", _json)


def query(name: str, /, accept: str = _ANY_ANSWER, **values: str | int | float | bool) -> Call[Any]:
    """Run a query of the library with `values` for its variables. Answers as `sparql` does."""
    path = f"/queries/{segment(name)}"
    return Call("GET", path, _json_or_text, headers={"Accept": accept}, params=values)


def ontology(include_snapshots: bool = False) -> Call[Ontology]:
    """Fetch the operator's Turtle, optionally with the snapshots made at run time."""
    params = {"include": "snapshots"} if include_snapshots else {}
    return Call("GET", "/ontology", _ontology, params=params)


def apply_ontology(text: str, etag: str | None = None, dry_run: bool = False) -> Call[Json]:
    """Replace the ontology, whole or not at all, and say what changed (or would change).

    With an `etag`, the edit is refused if the ontology has changed since that was read.
    """
    headers = {"Content-Type": "text/turtle", **({"If-Match": etag} if etag else {})}
    params = {"dry_run": True} if dry_run else {}
    return Call("PUT", "/ontology", _json, text.encode(), headers, params)


def advisories() -> Call[list[Json]]:
    """List the advisories that have been applied, each with its `bans`."""
    return Call("GET", "/advisories", _json)


def apply_advisories(records: Json | list[Json], dry_run: bool = False) -> Call[Json]:
    """Ban what one OSV record, or a list of them, says is affected.

    The reply has the `bans`, the snapshots `revoked`, the `workspaces` ended, and `exposed_runs`.
    """
    params = {"dry_run": True} if dry_run else {}
    return Call("POST", "/advisories", _json, to_json(records), JSON_BODY, params, open_ended=True)


def delete_advisory(id: str) -> Call[Json]:
    """Forget an advisory, which lifts its bans, and list the snapshots `reinstated`."""
    return Call("DELETE", f"/advisories/{segment(id)}", _json)


def ontology_versions() -> Call[list[Json]]:
    """List who applied which version of the ontology and when, newest first."""
    return Call("GET", "/ontology/versions", lambda response: response.json()["versions"])


def ontology_version(tag: str, file: str | None = None) -> Call[Ontology]:
    """Fetch a version's text as it was written, or that of a `file` that it imported."""
    return Call("GET", _version(tag), _ontology, params={"file": file} if file else {})


def ontology_changes(tag: str, since: str | None = None) -> Call[list[Json]]:
    """List what changes from the version `since`, by default the serving one, to this one."""
    params = {"since": since.strip('"')} if since else {}
    path = f"{_version(tag)}/changes"
    return Call("GET", path, lambda response: response.json()["changes"], params=params)


def restore_ontology(tag: str, etag: str | None = None, dry_run: bool = False) -> Call[Json]:
    """Apply an earlier version again. The rest is as for `apply_ontology`."""
    headers = {"If-Match": etag} if etag else {}
    params = {"dry_run": True} if dry_run else {}
    return Call("POST", f"{_version(tag)}/restore", _json, headers=headers, params=params)


def _operation(**fields: Any) -> Call[Json]:
    """Describe a request to the operations route, whose `action` field says what to do."""
    return Call("POST", "/graph/sandbox", _json, encode(fields), JSON_BODY, open_ended=True)


def _version(tag: str) -> str:
    """Return a version's path. Its tag may be in quotes, as an `etag` is."""
    return "/ontology/versions/" + segment(tag.strip('"'))


def workspace_path(id: str) -> str:
    """Return the path of a workspace's own route."""
    return f"/workspaces/{segment(id)}"


def segment(name: str) -> str:
    """Return a name, escaped to be one segment of a URL's path."""
    if not name:
        raise ValueError("The name or id is empty.")
    # `quote` spares dots, and a bare ".." would be resolved as a step up the path.
    return quote(name, safe="", errors="surrogateescape").replace(".", "%2E")


def no_content(_: httpx.Response) -> None:
    """Read nothing of a reply."""


def _json(response: httpx.Response) -> Any:
    return response.json()


class _Text(str):
    """A query's answer as text, with the service's warnings about it."""

    warnings: list[str]


def _json_or_text(response: httpx.Response) -> Any:
    media_type = response.headers.get("Content-Type", "").partition(";")[0].strip()
    if media_type.endswith(("/json", "+json")):
        return response.json()
    text = _Text(response.text)
    text.warnings = response.headers.get_list("Warmgraph-Warning")
    return text


def _revoked_count(response: httpx.Response) -> int:
    if response.status_code == httpx.codes.ACCEPTED:
        note = "The revocation holds, but is not yet on disk. A restart now would undo it."
        warnings.warn(note, RuntimeWarning, stacklevel=5)
    return response.json()["revoked"]


def _result(response: httpx.Response) -> Result:
    return Result.from_reply(response.json())


def _ontology(response: httpx.Response) -> Ontology:
    return Ontology(response.text, response.headers.get("ETag"))
