"""A command's limits and its end, in the terms of a shell, as agent frameworks expect them."""

from .results import Result
from .wire.calls import Json

# The refusal of a command that no kernel would take, such as one with a NUL character.
INVALID_COMMAND_CODE = "invalid_request"
_LONGEST_COMMAND_S = 3600


def longest_timeout_s(principal: Json) -> float:
    """Return the longest `timeout_s` that a command may have, given the reply of `whoami`."""
    return min(principal["quotas"]["maxTimeoutS"] or _LONGEST_COMMAND_S, _LONGEST_COMMAND_S)


def shell_exit_code(result: Result) -> int:
    """Return the exit code as a shell gives it: 128 and the number for a signal."""
    if result.exit_code is None:  # it was lost, so it must not read as a success
        return 255
    return result.exit_code if result.exit_code >= 0 else 128 - result.exit_code


def why_stopped(result: Result) -> str:
    """Return a line for the model on the limit or the fault that ended a command, if one did."""
    if result.error and result.status in ("timeout", "memory", "fault"):
        return f"\n{result.error['message']}\n"
    return ""
