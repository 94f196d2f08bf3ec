"""Principals' tokens. Only their hashes are kept, in the state directory and not in the graph.

A token belongs to a principal's name and IRI together. While the ontology lacks that pair the token
is suspended, so a passing state of the file destroys nothing and a namesake inherits nothing.
"""

import hashlib
import json
import secrets
import time
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, replace
from datetime import datetime
from typing import Any, Literal

from ...client.discovery import PRINCIPALS_PREFIX
from ...kg import ADMIN, KnowledgeGraph, Ontology, Principal, UnknownName
from ...sandboxes.protocol import SetupError
from .. import audit
from ..logs import timestamp
from ..schema.refusals import Refusal
from ..state import State
from .in_flight import InFlightRequests

GET_A_TOKEN = (
    "Send `Authorization: Bearer TOKEN`. `warmgraph token` prints the admin's, and "
    "`warmgraph token create NAME` makes a principal's."
)
_FILE = "tokens.json"
_ID_LENGTH = 12
_EXPIRED_KEPT_S = 7 * 24 * 3600

TokenState = Literal["active", "suspended", "expired"]


@dataclass(frozen=True, slots=True)
class Token:
    """What is known of a token, which is all but its secret. Times are in RFC 3339."""

    id: str
    """The start of its hash."""
    principal: str
    iri: str | None
    """None for a token of release 0.1.0, until an ontology declares a principal of its name."""
    made: str
    expires: str | None

    def belongs_in(self, principals: Mapping[str, str]) -> bool:
        """Return whether the token's principal is among these, which are IRIs by name."""
        return self.principal in principals and self.iri in (None, principals[self.principal])

    def has_expired(self, now: float) -> bool:
        """Return whether the token's life had ended by this Unix time."""
        return self.expires is not None and datetime.fromisoformat(self.expires).timestamp() <= now


def holder_of(graph: KnowledgeGraph, token: Token) -> Principal:
    """Return the principal of an active token, marked with that token's id."""
    return replace(graph.principals[token.principal], token=token.id)


class Tokens:
    """The principals' tokens by their hashes, in memory and in `tokens.json`."""

    def __init__(
        self,
        state: State,
        ontology: Ontology,
        in_flight: InFlightRequests,
        clock: Callable[[], float] = time.time,
    ) -> None:
        self._state = state
        self._in_flight = in_flight
        self._clock = clock
        self._by_hash = _read(state)
        self._declared: Mapping[str, str] = {}
        self._suspended: set[str] = set()
        self.follow(ontology)

    def require_active(self, secret: bytes) -> Token:
        """Return the token that has this secret, or raise a Refusal that says why it is no good."""
        return self._active(self._by_hash.get(hashlib.sha256(secret).hexdigest()))

    def require_active_id(self, id: str) -> Token:
        """Return the token with this id, for a caller who has proved otherwise that it holds it."""
        return self._active(next((each for each in self._by_hash.values() if each.id == id), None))

    def _active(self, token: Token | None) -> Token:
        if token is None:
            detail = "The token is not this service's, or is no longer."
            raise Refusal("wrong_token", detail, GET_A_TOKEN)
        state = self.state_of(token)
        if state == "expired":
            detail = f"The token expired at {token.expires}."
            raise Refusal("wrong_token", detail, "Ask the operator for a new one.")
        if state == "suspended":
            detail = f'The token is suspended: its principal "{token.principal}" is not declared.'
            fix = "Ask the operator. It works again once the ontology has that principal."
            raise Refusal("wrong_token", detail, fix)
        return token

    def state_of(self, token: Token) -> TokenState:
        """Return whether a token works now, and if not, why."""
        if token.has_expired(self._clock()):
            return "expired"
        return "active" if token.belongs_in(self._declared) else "suspended"

    def describe(self, token: Token) -> dict[str, Any]:
        """Return the API's description of a token."""
        return asdict(token) | {"state": self.state_of(token)}

    def listing(self) -> list[dict[str, Any]]:
        """Describe every token, oldest first."""
        return [self.describe(token) for token in self._by_hash.values()]

    def affected_by(self, ontology: Ontology) -> dict[str, dict[str, int]]:
        """Count, by principal, the tokens that an ontology would have `suspended` and `resumed`."""
        affected = {"suspended": Counter[str](), "resumed": Counter[str]()}
        for token in self._by_hash.values():
            state = self.state_of(token)
            would_work = token.belongs_in(ontology.principals)
            if state == "active" and not would_work:
                affected["suspended"][token.principal] += 1
            elif state == "suspended" and would_work:
                affected["resumed"][token.principal] += 1
        return {change: dict(counts) for change, counts in affected.items()}

    def knows(self, name: str) -> bool:
        """Return whether a principal of this name is declared, or has tokens."""
        return name in self._declared or any(t.principal == name for t in self._by_hash.values())

    def create(self, name: str, expires_in_s: float | None = None) -> tuple[str, Token]:
        """Make and store a token for a declared principal. Return its secret and its record."""
        self._require_declared(name)
        # 256 random bits, so a plain hash of it gives nothing away.
        secret = PRINCIPALS_PREFIX + secrets.token_urlsafe(32)
        digest = hashlib.sha256(secret.encode()).hexdigest()
        now = self._clock()
        expires = None if expires_in_s is None else timestamp(now + expires_in_s)
        token = Token(digest[:_ID_LENGTH], name, self._declared[name], timestamp(now), expires)
        long_ago = now - _EXPIRED_KEPT_S
        kept = {key: each for key, each in self._by_hash.items() if not each.has_expired(long_ago)}
        kept[digest] = token
        self._state.write(_FILE, _encode(kept))
        self._by_hash = kept
        audit.record("token_created", holder=name, id=token.id, expires=expires)
        return secret, token

    def revoke(self, name: str, id: str | None = None) -> tuple[int, bool]:
        """Delete one of a principal's tokens, or all, and end their requests.

        Return how many, and whether that is on disk. They end even if it is not.
        """
        if not self.knows(name):
            self._require_declared(name)
        held = (token for token in self._by_hash.values() if token.principal == name)
        ids = [token.id for token in held if id in (None, token.id)]
        if id is not None and not ids:
            detail = f'Principal "{name}" has no token with the id {id[:100]!r}.'
            raise Refusal("unknown_token", detail, "`warmgraph token list` gives the ids.")
        self._by_hash = {key: each for key, each in self._by_hash.items() if each.id not in ids}
        self._in_flight.cancel(lambda principal, _: principal.token in ids)
        audit.record("tokens_revoked", holder=name, count=len(ids), ids=ids)
        return len(ids), self._save_or_defer()

    def follow(self, ontology: Ontology) -> None:
        """Suspend the tokens whose principal an ontology lacks, and resume those that it has."""
        self._declared = ontology.principals
        before = self._suspended
        self._suspended = {
            each.id for each in self._by_hash.values() if not each.belongs_in(self._declared)
        }
        self._in_flight.cancel(lambda principal, _: principal.token in self._suspended)
        if not self._state.is_read_only:
            self._record("tokens_suspended", self._suspended - before)
            self._record("tokens_resumed", before - self._suspended)
            self._bind_old_tokens()

    def _record(self, event: str, ids: set[str]) -> None:
        """Log an event for each principal that holds any of these tokens."""
        by_holder: dict[str, list[str]] = {}
        for token in self._by_hash.values():
            if token.id in ids:
                by_holder.setdefault(token.principal, []).append(token.id)
        for name, held in by_holder.items():
            audit.record(event, holder=name, count=len(held), ids=held)

    def _bind_old_tokens(self) -> None:
        """Give each token of release 0.1.0 the IRI of the first principal seen under its name."""
        bound = {
            key: replace(token, iri=self._declared[token.principal])
            for key, token in self._by_hash.items()
            if token.iri is None and token.principal in self._declared
        }
        if bound:
            self._by_hash |= bound
            self._save_or_defer()

    def _save_or_defer(self) -> bool:
        return self._state.commit_or_defer({_FILE: _encode(self._by_hash)})

    def _require_declared(self, name: str) -> None:
        if name == ADMIN.name:
            fix = "`warmgraph token` prints it. To change it, delete the file `token` and restart."
            raise Refusal("invalid_request", "The admin has one token of its own.", fix)
        if name not in self._declared:
            unknown = UnknownName("principal", name, self._declared)
            unknown.fix += ' Declare one with `:team a :Principal ; :name "team" ; :may :Execute .`'
            raise unknown


def _encode(by_hash: Mapping[str, Token]) -> bytes:
    return json.dumps({key: asdict(token) for key, token in by_hash.items()}, indent=1).encode()


def _read(state: State) -> dict[str, Token]:
    """Return the stored tokens by hash, or raise SetupError."""
    by_hash: dict[str, Token] = {}
    if path := state.find(_FILE):
        try:
            for digest, stored in json.loads(path.read_bytes()).items():
                by_hash[digest] = token = Token(
                    id=digest[:_ID_LENGTH],
                    principal=str(stored["principal"]),
                    iri=stored.get("iri"),
                    made=str(stored["made"]),
                    expires=stored.get("expires"),
                )
                token.has_expired(0)  # raises for a damaged time
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as cause:
            raise SetupError(
                f"Cannot read the principals' tokens in {path}: {cause!r}.",
                "Restore the file, or delete it and make them again.",
            ) from None
    return by_hash
