"""The `Refusal` exception, and the translation of every other expected error into one."""

import errno
import logging
from typing import Any

from ...kg import GraphError, OntologyError
from ...sandboxes.protocol import JobRefused, NoRoom, NoSpace, SandboxFatalError, Unfit, WarmFailed
from ...sandboxes.registry import Draining
from .. import audit
from ..state import NotSaved
from .codes import CODES

log = logging.getLogger(__name__)

_SETUP_LIMITS = {
    "Timeout": "WARMGRAPH_SETUP_TIMEOUT_S, or its owner's :maxTimeoutS,",
    "MemoryLimit": "WARMGRAPH_SETUP_MEMORY_MB, or its owner's :maxMemoryMb,",
}
_RETRY_AFTER_S = {429: 1, 503: 5}


class Refusal(Exception):
    """A request that the service will not serve.

    `code` is a key of `CODES`, `detail` is the cause, and `fix` is what the caller can do about it.
    `extra` has further fields for the reply.
    """

    def __init__(
        self, code: str, detail: str, fix: str, *, temporary: bool = False, **extra: Any
    ) -> None:
        super().__init__(f"{detail} {fix}")
        self.code = code
        self.detail = detail
        self.fix = fix
        self.extra = extra
        self.status = CODES[code].status
        if temporary:
            self.status = CODES[code].temporary_status or self.status
        self.retry_after_s = _RETRY_AFTER_S.get(self.status)

    def problem(self) -> dict[str, Any]:
        """Return the refusal as the body of a reply, in the form of RFC 9457."""
        return {
            "type": f"urn:warmgraph:problem:{self.code}",
            "title": self.code.replace("_", " ").capitalize(),
            "status": self.status,
            "code": self.code,
            "detail": self.detail,
            "fix": self.fix,
            **self.extra,
        }


def as_refusal(error: Exception) -> Refusal | None:
    """Return the refusal for an expected error, or None if the error is a bug."""
    match error:
        case Refusal():
            return error
        case OntologyError(line=line, column=column):
            place = f"Line {line}, column {column}: " if line else ""
            return Refusal(error.code, place + error.detail, error.fix, line=line, column=column)
        case GraphError() | JobRefused():
            return Refusal(error.code, error.detail, error.fix)
        case Unfit():
            detail = f"No rung that is allowed can run this: {str(error).rstrip('.')}."
            return Refusal("no_rung", detail, "Leave `rung` out, or choose another policy.")
        case WarmFailed():
            return _warm_failure(error)
        case NoRoom():
            return Refusal("rung_full", f"Nothing was run: {error}.", error.fix)
        case NoSpace() | OSError(errno=errno.ENOSPC | errno.EDQUOT):
            return disk_full(error)
        case OSError(errno=errno.EMFILE | errno.ENFILE | errno.ENOMEM):
            detail = f"The service has run short of descriptors or memory: {error}."
            return Refusal("overloaded", detail, "Send fewer at once, or raise its limits.")
        case NotSaved():
            detail = f"The state directory cannot be written, and nothing was changed: {error}."
            return Refusal("state_not_writable", detail, "Have the operator check its disk.")
        case SandboxFatalError():
            detail = f"No rung could start the snippet: {error}."
            return Refusal("not_started", detail, "Try again. The service's log has more.")
        case Draining():
            return Refusal("stopping", "The service is stopping.", "Try again once it is up.")
    return None


def refusal_for(error: Exception, what: str) -> Refusal:
    """Return the refusal for any error, and audit it. A bug is logged and becomes a 500."""
    if not (refusal := as_refusal(error)):
        log.error("%s failed", what, exc_info=error)
        detail = f"The service failed, with {type(error).__name__}."
        refusal = Refusal("internal_error", detail, "Report it, with the log.")
    # The detail is left out, because it can quote what the caller sent.
    quota = refusal.extra.get("quota")
    audit.record(
        "refused", request=what[:300], status=refusal.status, code=refusal.code, quota=quota
    )
    return refusal


def disk_full(cause: Exception) -> Refusal:
    """Return the refusal for a full disk of the host's."""
    detail = f"A disk is full, and nothing was run or changed: {cause}."
    fix = "Free some space under the state directory and TMPDIR, or send smaller files."
    return Refusal("disk_full", detail, fix)


def _warm_failure(failure: WarmFailed) -> Refusal:
    """Return the refusal for a snapshot whose imports or setup code failed."""
    extra = {"error": failure.error, "output": failure.output}
    if failure.module:
        detail = f"Module {failure.module} cannot be imported ahead of time. {failure}."
        fix = "Correct the name, add its package to `packages`, or import it in the snippet."
        if failure.error["type"] == "Unforkable":
            cause = failure.error["message"]
            detail = f"Module {failure.module} cannot be imported ahead of time: {cause}."
            fix = "Import it in `setup` instead, or leave it for the snippet to import."
        return Refusal("import_failed", detail, fix, **extra)
    fix = "Correct the setup code."
    if failure.error["type"] == "Unforkable":
        fix = "Leave that to the snippet. Setup with a network is not repeated in each child."
    setting = _SETUP_LIMITS.get(failure.error["type"])
    if setting and not failure.error["traceback"]:  # or the code itself raised one of that name
        fix = f"Do less in it, or have {setting} raised."
    detail = f"The setup code of snapshot {failure.snapshot} failed. {failure}."
    return Refusal("setup_failed", detail, fix, **extra)
