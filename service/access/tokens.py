"""Principals' tokens. Only their hashes are kept, in the state directory and not in the graph."""

import hashlib
import json
import logging
import secrets
import time
from collections.abc import Collection

from ...client.discovery import PRINCIPALS_PREFIX
from ...kg import ADMIN, Ontology, UnknownName
from ...sandboxes.protocol import SetupError
from .. import audit
from ..logs import timestamp
from ..schema.refusals import Refusal
from ..state import State
from .in_flight import InFlightRequests

log = logging.getLogger(__name__)

_FILE = "tokens.json"


class Tokens:
    """The hashes of the principals' tokens, in memory and in `tokens.json`."""

    def __init__(self, state: State) -> None:
        self._state = state
        self._by_hash: dict[str, dict[str, str]] = {}
        if path := state.find(_FILE):
            try:
                for hash, record in json.loads(path.read_bytes()).items():
                    self._by_hash[hash] = {key: str(record[key]) for key in ("principal", "made")}
            except (OSError, ValueError, LookupError, TypeError, AttributeError) as cause:
                raise SetupError(
                    f"Cannot read the principals' tokens in {path}: {cause!r}.",
                    "Restore the file, or delete it and make them again.",
                ) from None

    def holder(self, secret: bytes) -> str:
        """Return the name of the principal that has this token, or "" if none has."""
        return self._by_hash.get(hashlib.sha256(secret).hexdigest(), {}).get("principal", "")

    def create(self, name: str, ontology: Ontology) -> str:
        """Make, store and return a token for a declared principal."""
        _require_declared(name, ontology)
        # 256 random bits, so a plain hash of it gives nothing away.
        token = PRINCIPALS_PREFIX + secrets.token_urlsafe(32)
        record = {"principal": name, "made": timestamp(time.time())}
        grown = self._by_hash | {hashlib.sha256(token.encode()).hexdigest(): record}
        self._save(grown)
        self._by_hash = grown
        audit.record("token_created", holder=name)
        return token

    def revoke(
        self, name: str, ontology: Ontology, in_flight: InFlightRequests | None = None
    ) -> int:
        """End all of a principal's tokens and its requests under way. Return how many tokens.

        They end before the disk is written, so that they end even if that fails.
        """
        if not any(record["principal"] == name for record in self._by_hash.values()):
            _require_declared(name, ontology)
        count = self._drop(name)
        if in_flight:
            in_flight.cancel(lambda principal, _: principal == name)
        self._save(self._by_hash)
        return count

    def keep_only(self, names: Collection[str]) -> None:
        """Delete the tokens of every principal that is not named.

        Otherwise a principal that is later declared under such a name would inherit its tokens.
        """
        gone = {record["principal"] for record in self._by_hash.values()} - set(names)
        if gone and not self._state.is_read_only:
            for name in sorted(gone):
                self._drop(name)
            try:
                self._save(self._by_hash)
            except OSError as cause:
                log.error("the tokens of removed principals could not be deleted: %s", cause)

    def _drop(self, name: str) -> int:
        """Forget a principal's tokens in memory, and return how many it had."""
        kept = {hash: each for hash, each in self._by_hash.items() if each["principal"] != name}
        count = len(self._by_hash) - len(kept)
        self._by_hash = kept
        audit.record("tokens_revoked", holder=name, count=count)
        return count

    def _save(self, by_hash: dict[str, dict[str, str]]) -> None:
        self._state.write(_FILE, json.dumps(by_hash, indent=1).encode())


def _require_declared(name: str, ontology: Ontology) -> None:
    if name == ADMIN.name:
        fix = "`warmgraph token` prints it. To change it, delete the file `token` and restart."
        raise Refusal("invalid_request", "The admin has one token of its own.", fix)
    if name not in ontology.principals:
        unknown = UnknownName("principal", name, ontology.principals)
        unknown.fix += ' Declare one with `:team a :Principal ; :name "team" ; :may :Execute .`'
        raise unknown
