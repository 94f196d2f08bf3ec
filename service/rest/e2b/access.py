"""Who a request to /e2b is from: an API key, or the access token of one sandbox."""

import hmac
from base64 import b64decode
from contextlib import suppress

from starlette.requests import Request

from ....kg import ADMIN, Principal
from ...access.tokens import holder_of
from ...app import Service
from ...schema.refusals import Refusal
from .messages import not_supported
from .sandboxes import E2bSandbox, E2bSandboxes

# Keys of a request's scope.
SANDBOX = "warmgraph.e2b.sandbox"
SANDBOXES = "warmgraph.e2b.sandboxes"
KEYS = "warmgraph.e2b.keys"

_USERS = ("", "user", "root")  # each stands for the jail's one user
_SET_A_KEY = "Set E2B_API_KEY to a token. `warmgraph token create NAME` makes a principal's."


class E2bKeys:
    """Checks API keys, and issues and checks sandboxes' access tokens.

    An access token is the id of the API key that asked for it, and a signature over that and the
    sandbox. So it opens one sandbox, works only while the key does, and need not be stored.
    """

    def __init__(self, service: Service, admin_token: str | None) -> None:
        self._service = service
        self._admin_token = admin_token.encode(errors="surrogateescape") if admin_token else None

    def principal_for_key(self, request: Request) -> Principal:
        """Return the principal whose API key a request has, or refuse it."""
        key = request.headers.get("x-api-key", "").encode("latin-1")
        if self._admin_token is None or hmac.compare_digest(key, self._admin_token):
            return ADMIN
        if not key:
            raise Refusal("missing_token", "The request has no X-API-KEY.", _SET_A_KEY)
        return holder_of(self._service.graph, self._service.tokens.require_active(key))

    def access_token(self, sandbox: E2bSandbox, key_id: str) -> str:
        """Return the token by which the holder of an API key calls this sandbox."""
        signed = f"{sandbox.note['salt']} {sandbox.id} {key_id}".encode()
        return f"{key_id}.{hmac.digest(self._admin_token or b'', signed, 'sha256').hex()}"

    def principal_for_sandbox(self, request: Request, sandbox: E2bSandbox) -> Principal:
        """Return the principal to whom a request's access token was issued, or refuse it."""
        if self._admin_token is None:
            return ADMIN
        headers = request.headers
        given = headers.get("x-access-token") or headers.get("e2b-traffic-access-token", "")
        key_id = given.partition(".")[0]
        if not hmac.compare_digest(given.encode(), self.access_token(sandbox, key_id).encode()):
            detail = "The request does not have this sandbox's access token."
            raise Refusal("wrong_token", detail, "`Sandbox.connect(id)` gets it.")
        if not key_id:
            return ADMIN
        return holder_of(self._service.graph, self._service.tokens.require_active_id(key_id))


def refuse_other_user(request: Request) -> None:
    """Refuse a request that asks to act as a user whom the sandbox does not have."""
    names = [request.query_params.get("username", "")]
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            names.append(b64decode(credentials).decode().partition(":")[0])
    for name in names:
        if name not in _USERS:
            raise not_supported(f"a second user, such as {name[:100]!r}", "Leave `user` out.")


def sandbox_of(request: Request) -> E2bSandbox:
    """Return the sandbox that a request's access token has opened."""
    return request.scope[SANDBOX]


def sandboxes_of(request: Request) -> E2bSandboxes:
    """Return the service's sandboxes."""
    return request.scope[SANDBOXES]


def keys_of(request: Request) -> E2bKeys:
    """Return what issues the service's access tokens."""
    return request.scope[KEYS]
