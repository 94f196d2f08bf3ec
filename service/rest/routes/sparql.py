"""The SPARQL 1.1 Protocol, for queries only, and the library of named queries."""

import asyncio
from dataclasses import asdict
from typing import Any
from urllib.parse import parse_qs

from fastapi import APIRouter, Request, Response

from ....kg import Answer
from ...schema.refusals import Refusal
from ..bodies import REFUSALS, json_response, principal_of, read_body, service_of, unless_hung_up

router = APIRouter(tags=["graph"], responses=REFUSALS)

_LARGEST_BODY = 13 << 20  # the longest query, with each character as four escaped bytes
_FORM = "application/x-www-form-urlencoded"
_DIRECT = "application/sparql-query"
_ANSWER: dict[int | str, dict[str, Any]] = {
    200: {"description": "In the format that `Accept` asks for.", "content": {"*/*": {}}}
}
_QUERY = {"type": "string", "examples": ["SELECT ?name WHERE { ?s a :WarmSnapshot ; :name ?name }"]}
_IN_URL = {"parameters": [{"name": "query", "in": "query", "required": True, "schema": _QUERY}]}
_AS_FORM = {"type": "object", "required": ["query"], "properties": {"query": _QUERY}}
_IN_BODY = {"requestBody": {"content": {_DIRECT: {"schema": _QUERY}, _FORM: {"schema": _AS_FORM}}}}


@router.head("/sparql", include_in_schema=False)
@router.api_route("/sparql/", methods=["GET", "HEAD"], include_in_schema=False)
@router.get("/sparql", responses=_ANSWER, response_class=Response, openapi_extra=_IN_URL)
async def query_by_url(request: Request) -> Response:
    """Ask the graph. The prefixes `:`, rdf, rdfs, owl, xsd and prov are predeclared."""
    return await _answer(request, _parameters(request.scope["query_string"]))


@router.post("/sparql/", include_in_schema=False)
@router.post("/sparql", responses=_ANSWER, response_class=Response, openapi_extra=_IN_BODY)
async def query_by_post(request: Request) -> Response:
    """Ask the graph, with the query as a form field or as the whole body."""
    parameters = _parameters(request.scope["query_string"])
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    body = await read_body(request, _LARGEST_BODY)
    if kind == _FORM:
        for name, values in (await asyncio.to_thread(_parameters, body)).items():
            parameters.setdefault(name, []).extend(values)
    elif kind in (_DIRECT, "application/sparql-update"):
        parameters["query" if kind == _DIRECT else "update"] = [_text(body)]
    else:
        detail = f"A query cannot be sent as {kind[:100] or 'a body with no Content-Type'}."
        raise Refusal("unsupported_media_type", detail, f"Send {_DIRECT} or {_FORM}.")
    return await _answer(request, parameters)


@router.get("/queries")
async def list_queries(request: Request) -> Response:
    """List the named queries, each with its question, its variables and its text."""
    library = service_of(request).queries.library()
    return json_response(
        [
            {
                "name": query.name,
                "question": query.question,
                "variables": [asdict(variable) for variable in query.variables],
                "text": query.text,
                "internal": query.is_internal,
            }
            for query in library
        ]
    )


@router.get("/queries/{name}", responses=_ANSWER, response_class=Response)
async def named_query(request: Request, name: str) -> Response:
    """Run a query of the library, with its variables as URL parameters."""
    values = {
        key: ",".join(each) for key, each in _parameters(request.scope["query_string"]).items()
    }
    accept = request.headers.get("accept")
    work = service_of(request).queries.named(name, values, accept, principal_of(request))
    return _as_response(await unless_hung_up(request, work))


async def _answer(request: Request, parameters: dict[str, list[str]]) -> Response:
    """Answer the one query in the protocol's parameters, or raise a Refusal."""
    if "update" in parameters:
        detail = "SPARQL Update is refused: this endpoint only answers queries."
        raise Refusal("update_refused", detail, "Change the graph with PUT /ontology.")
    if len(queries := parameters.get("query", [])) != 1:
        detail = f"The request has {len(queries)} queries."
        raise Refusal("missing_query", detail, "Send exactly one, as `query`.")
    work = service_of(request).queries.query(
        queries[0],
        request.headers.get("accept"),
        [iri for iri in parameters.get("default-graph-uri", ()) if iri],
        [iri for iri in parameters.get("named-graph-uri", ()) if iri],
        {key[1:]: ",".join(each) for key, each in parameters.items() if key.startswith("$")},
        principal_of(request),
    )
    return _as_response(await unless_hung_up(request, work))


def _as_response(answer: Answer) -> Response:
    headers = {"Vary": "Accept"}
    if answer.warnings:
        headers["Warmgraph-Warning"] = " ".join(answer.warnings).encode("unicode_escape").decode()
    return Response(answer.body, headers=headers, media_type=answer.media_type)


def _parameters(encoded: bytes) -> dict[str, list[str]]:
    """Parse a query string or a form, or raise a Refusal."""
    try:
        return parse_qs(
            _text(encoded), keep_blank_values=True, errors="strict", max_num_fields=1000
        )
    except ValueError:
        raise _not_text() from None


def _text(encoded: bytes) -> str:
    try:
        return encoded.decode()
    except UnicodeDecodeError:
        raise _not_text() from None


def _not_text() -> Refusal:
    detail = "The query is not UTF-8 text, or comes with too many parameters."
    return Refusal("malformed_query", detail, "Save and send it as UTF-8.")
