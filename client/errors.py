"""What the client raises. A snippet's own failure is not here: that is a `Result`."""

from __future__ import annotations

TYPE_CHECKING = False  # as in this package's __init__
if TYPE_CHECKING:
    from collections.abc import Mapping
    from typing import Any


def own_problem(status: int, code: str, detail: str, fix: str) -> dict[str, Any]:
    """Return a refusal in the service's form, for a request that the client itself refuses."""
    return {
        "type": f"urn:warmgraph:problem:{code}",
        "title": code.replace("_", " ").capitalize(),
        "status": status,
        "code": code,
        "detail": detail,
        "fix": fix,
    }


class WarmgraphError(Exception):
    """A call did not get its answer. `detail` is the cause and `fix` the remedy."""

    def __init__(self, detail: str, fix: str | None = None) -> None:
        super().__init__(detail)
        self.detail = detail
        self.fix = fix

    def __str__(self) -> str:
        return f"{self.detail}\n{self.fix}" if self.fix else self.detail


class Refused(WarmgraphError):
    """The service refused the request, so nothing ran or changed.

    Attributes:
        code: A stable name for the cause, on which programs can branch.
        status: The HTTP status.
        retry_after: Seconds to wait before trying again, for 429 and 503.
        problem: The whole reply, with any fields that are particular to the code.
    """

    def __init__(
        self, status: int, problem: Mapping[str, Any], retry_after: float | None = None
    ) -> None:
        super().__init__(str(problem.get("detail") or f"HTTP {status}"), problem.get("fix"))
        self.args = (status, problem, retry_after)  # so that it survives a process pool's pickle
        self.status = status
        self.code = str(problem.get("code", "unknown"))
        self.retry_after = retry_after
        self.problem = problem


class Unreachable(WarmgraphError):
    """No connection was made, so nothing ran and the call is safe to repeat."""


class ConnectionLost(WarmgraphError):
    """The request was sent and no answer came, so it may or may not have taken effect."""
