"""Checks a request against the permissions and quotas that the ontology gives its principal."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from ...kg import ADMIN, KnowledgeGraph, Permission, Principal
from ...sandboxes.protocol import WarmFailed
from ..schema.refusals import Refusal
from ..schema.requests import Message

M = TypeVar("M", bound=Message)

_ASK = "Ask the operator to add `{}` to it in the ontology."


def allows(principal: Principal, any_of: Collection[Permission]) -> bool:
    """Return whether the principal has one of these permissions, or none is needed."""
    return not any_of or not principal.may.isdisjoint(any_of)


def require(principal: Principal, *any_of: Permission, to: str) -> None:
    """Raise a Refusal unless the principal has one of the permissions. `to` names the act."""
    if not allows(principal, any_of):
        needs = " or ".join(f":{permission}" for permission in any_of)
        detail = f'Principal "{principal.name}" may not {to}, which needs {needs}.'
        raise Refusal("forbidden", detail, _ASK.format(f":may :{any_of[0]}"))


def require_policy(principal: Principal, policy: str) -> None:
    """Raise a Refusal unless the principal may use the policy."""
    if principal.policies is not None and policy not in principal.policies:
        detail = f'Principal "{principal.name}" may not use policy "{policy}".'
        fix = (
            f"Its :allowedPolicy has {', '.join(sorted(principal.policies))}. Name one of those, "
            "and use no snapshot or workspace that has another."
        )
        raise Refusal("policy_not_allowed", detail, fix)


def require_callback(principal: Principal, helper: str) -> None:
    """Raise a Refusal unless the principal may call the operator's helper."""
    if principal.callbacks is not None and helper not in principal.callbacks:
        detail = f'Principal "{principal.name}" may not call the helper "{helper}".'
        fix = _ASK.format(f':allowedCallback "{helper}"')
        raise Refusal("callback_not_allowed", detail, fix)


@contextmanager
def hiding_setup(graph: KnowledgeGraph, principal: Principal) -> Iterator[None]:
    """Cut a failure of setup code that the principal may not read down to the error's type.

    The traceback quotes that code, and the message and the output may.
    """
    try:
        yield
    except WarmFailed as failure:
        snapshot = graph.tree.views.get(failure.snapshot)
        if failure.module or snapshot is None or not snapshot.recipe.setup:
            raise
        if principal.reads_setup(snapshot.owner):
            raise
        message = "only an administrator is shown more"
        error = {"type": failure.error["type"], "message": message, "traceback": ""}
        raise WarmFailed(failure.snapshot, None, error, "") from None


def over_quota(
    name: str, quota: str, most: float, fact: str, fix: str, *, temporary: bool = False
) -> Refusal:
    """Return the refusal for passing a quota. It is `temporary` if waiting may be enough."""
    detail = f'Principal "{name}" has the quota :{quota} {most:g}, and {fact}.'
    return Refusal("quota_exceeded", detail, fix, temporary=temporary, quota=quota, limit=most)


def current(graph: KnowledgeGraph, principal: Principal) -> Principal:
    """Return the principal as the ontology has it now, which a long batch or stream can outlast."""
    return graph.principals.get(principal.name, principal)


def admitted(graph: KnowledgeGraph, principal: Principal, request: M) -> M:
    """Return the request with its default limits lowered to the principal's quotas.

    Raises if it asks for more than a quota, or names a snapshot that the principal may not see.
    """
    if principal is ADMIN:
        return request
    changes: dict[str, Any] = {}
    for field, quota, most in (
        ("memory_mb", "maxMemoryMb", principal.max_memory_mb),
        ("memory_mb", "maxTotalMemoryMb", principal.max_total_memory_mb),
        ("timeout_s", "maxTimeoutS", principal.max_timeout_s),
    ):
        if most is not None and getattr(request, field, 0) > most:
            if field in request.model_fields_set:
                fact = f"`{field}` is above that"
                fix = f"Ask for less, or leave `{field}` out."
                raise over_quota(principal.name, quota, most, fact, fix)
            changes[field] = min(most, changes.get(field, most))
    if (ref := getattr(request, "snapshot", None)) is not None:
        snapshot = graph.snapshot(ref, principal)
        # A shared name stays, and follows an edit while the request waits.
        if snapshot.owner or ref not in snapshot.names:
            changes["snapshot"] = snapshot.id
    return with_defaults(request, **changes) if changes else request


def with_defaults(request: M, **changes: Any) -> M:
    """Return a copy of a request with these values, which do not count as named by its caller."""
    changed = request.model_copy(update=changes)
    changed.model_fields_set.intersection_update(request.model_fields_set)
    return changed
