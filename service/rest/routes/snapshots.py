"""Routes for snapshots. `ref` is a name or an id."""

from fastapi import APIRouter, Request, Response

from ....kg import Snapshot
from ...advisories import sbom
from ...schema.reading import refuse_large_code
from ...schema.replies import Lineage, Revocation, SnapshotReply
from ...schema.requests import SnapshotRequest
from ..bodies import REFUSALS, json_response, principal_of, read_message, service_of, takes

router = APIRouter(prefix="/snapshots", tags=["snapshots"], responses=REFUSALS)


@router.get("", response_model=list[SnapshotReply])
async def list_snapshots(request: Request) -> Response:
    """List every snapshot that the caller may see, parents before their children."""
    return json_response(_describe_visible(request, service_of(request).graph.snapshots()))


@router.post(
    "",
    status_code=201,
    response_model=SnapshotReply,
    responses={200: {"model": SnapshotReply, "description": "It was there already."}},
    openapi_extra=takes(SnapshotRequest),
)
async def create_snapshot(request: Request) -> Response:
    """Make a snapshot and warm it. One whose setup fails is not kept."""
    service = service_of(request)
    message = await read_message(request, SnapshotRequest)
    refuse_large_code(len(message.setup.encode()), service.settings.max_code_bytes)
    snapshot, is_new = await service.warmer.create_snapshot(message, principal_of(request))
    return json_response(_describe_all(request, [snapshot])[0], 201 if is_new else 200)


@router.get("/{ref:any_text}/lineage", response_model=Lineage)
async def lineage(request: Request, ref: str) -> Response:
    """List a snapshot's ancestors and descendants, nearest first."""
    if not request.scope["raw_path"].endswith(b"/lineage"):  # an escaped slash, in a name
        return await get_snapshot(request, f"{ref}/lineage")
    graph = service_of(request).graph
    id = _find(request, ref).id
    related = {"ancestors": graph.ancestors(id), "descendants": graph.descendants(id)}
    return json_response({key: _describe_visible(request, each) for key, each in related.items()})


@router.get("/{ref:any_text}/sbom", responses={200: {"content": {sbom.MEDIA_TYPE: {}}}})
async def bill_of_materials(request: Request, ref: str) -> Response:
    """List every distribution that a run on the snapshot could import, as CycloneDX JSON."""
    if not request.scope["raw_path"].endswith(b"/sbom"):  # an escaped slash, in a name
        return await get_snapshot(request, f"{ref}/sbom")
    document = sbom.bill_of_materials(service_of(request).graph, _find(request, ref))
    return json_response(document, 200, **{"Content-Type": sbom.MEDIA_TYPE})


@router.post("/{ref:any_text}/warm", response_model=SnapshotReply)
async def warm(request: Request, ref: str) -> Response:
    """Give a snapshot a live parent now, on the rung where a run on it would go."""
    await service_of(request).warmer.warm_snapshot(_find(request, ref), principal_of(request))
    return await get_snapshot(request, ref)


@router.post(
    "/{ref:any_text}/revoke",
    response_model=Revocation,
    responses={202: {"model": Revocation, "description": "It holds, but is not yet on disk."}},
)
async def revoke(request: Request, ref: str) -> Response:
    """Revoke a snapshot and its descendants, and end their parents. `revoked` lists their ids."""
    revoked, is_saved = service_of(request).snapshots.revoke(_find(request, ref).id)
    reply = {**_describe(request, ref), "revoked": revoked, "saved": is_saved}
    return json_response(reply, 200 if is_saved else 202)


@router.post("/{ref:any_text}/reinstate", response_model=SnapshotReply)
async def reinstate(request: Request, ref: str) -> Response:
    """Undo the revocation of a snapshot and its descendants. Refused while a ban holds it."""
    service_of(request).snapshots.reinstate(_find(request, ref))
    return await get_snapshot(request, ref)


@router.get("/{ref:any_text}", response_model=SnapshotReply)
async def get_snapshot(request: Request, ref: str) -> Response:
    """Describe a snapshot. Its owner and an administrator also get its `setup` code."""
    described = _describe(request, ref)
    snapshot = _find(request, ref)
    if principal_of(request).reads_setup(snapshot.owner):
        described["setup"] = snapshot.recipe.setup
    return json_response(described)


@router.delete("/{ref:any_text}", status_code=204)
async def delete_snapshot(request: Request, ref: str) -> None:
    """Delete a snapshot that was made at run time, and from which nothing is derived."""
    service_of(request).snapshots.delete(ref, principal_of(request))


def _find(request: Request, ref: str) -> Snapshot:
    return service_of(request).graph.snapshot(ref, principal_of(request))


def _describe_visible(request: Request, snapshots: list[Snapshot]) -> list[SnapshotReply]:
    service = service_of(request)
    seen = [each for each in snapshots if service.workspaces.is_listed(each, principal_of(request))]
    return _describe_all(request, seen)


def _describe(request: Request, ref: str) -> SnapshotReply:
    return _describe_all(request, [_find(request, ref)])[0]


def _describe_all(request: Request, snapshots: list[Snapshot]) -> list[SnapshotReply]:
    service = service_of(request)
    named = [service.graph.tree.named_for(each, principal_of(request)) for each in snapshots]
    return service.snapshots.describe(named)
