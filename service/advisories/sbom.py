"""A snapshot's software bill of materials, in CycloneDX's JSON."""

import time
from importlib.metadata import version
from typing import Any
from urllib.parse import quote
from uuid import uuid4

from ...kg import KnowledgeGraph, Snapshot
from ..logs import timestamp
from ..schema.refusals import Refusal

MEDIA_TYPE = "application/vnd.cyclonedx+json"


def bill_of_materials(graph: KnowledgeGraph, snapshot: Snapshot) -> dict[str, Any]:
    """Return the document that lists each distribution that a run on the snapshot could import."""
    for each in (snapshot, *graph.ancestors(snapshot.id)):
        if each.recipe.packages and not each.recipe.resolved:
            detail = f"The versions of {', '.join(each.recipe.packages)} are not known yet."
            raise Refusal("snapshot_unavailable", detail, "See the service's log for why.")
    in_layers = dict(snapshot.holds)
    components = [
        _component(name, held, "layer" if name in in_layers else "interpreter")
        for name, held in sorted(graph.tree.holds(snapshot.id).items())
    ]
    subject = {
        "type": "application",
        "bom-ref": snapshot.id,
        "name": snapshot.name or snapshot.id,
        "version": snapshot.id,
    }
    tool = {"type": "application", "name": "warmgraph", "version": version("warmgraph")}
    return {
        "bomFormat": "CycloneDX",
        "specVersion": "1.6",
        "serialNumber": uuid4().urn,
        "version": 1,
        "metadata": {
            "timestamp": timestamp(time.time()),
            "tools": {"components": [tool]},
            "component": subject,
        },
        "components": components,
        "dependencies": [{"ref": snapshot.id, "dependsOn": [each["purl"] for each in components]}],
    }


def _component(name: str, held: str, source: str) -> dict[str, Any]:
    purl = f"pkg:pypi/{quote(name, safe='')}@{quote(held, safe='')}"
    return {
        "type": "library",
        "bom-ref": purl,
        "name": name,
        "version": held,
        "purl": purl,
        "properties": [{"name": "warmgraph:source", "value": source}],
    }
