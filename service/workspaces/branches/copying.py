"""Branching by save and restore, for a workspace whose process cannot be forked."""

from ....sandboxes.workspaces import Declined, Resident
from ...rungs.protocol import Rung
from ...schema.refusals import Refusal
from ..saves.saving import Save, Saver
from ..workspace import Workspace

_MOST_NAMED = 10


class NotForked(Exception):
    """The workspace is unchanged, and cannot be forked. `fix` would let it be, if anything can."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.fix = fix


async def save_for_copies(
    saver: Saver,
    workspace: Workspace,
    rung: Rung,
    resident: Resident,
    obstacle: NotForked,
    allow_dropping: bool,
) -> Save:
    """Save a workspace that goes on running. Refuse if its copies would lack something unasked."""
    if workspace.has_commands and not allow_dropping:
        raise _refusal(obstacle, "would lack the commands that are running", "End those")
    try:
        save = await saver.save(workspace, rung, resident)
    except Declined as cause:
        detail = f"The workspace cannot be forked: {obstacle}. Nor could it be saved: {cause}."
        fix = obstacle.fix or "Delete what is in the way, and try again"
        raise Refusal("cannot_branch", detail, f"{fix}.") from None
    if save.dropped and not allow_dropping:
        raise _refusal_to_drop(obstacle, save.dropped)
    return save


def dropped_by_copies(
    copies: list[Workspace], obstacle: NotForked, allow_dropping: bool
) -> tuple[str, ...]:
    """Return the variables that new copies lack, or refuse. What was saved may yet fail to load."""
    dropped: dict[str, str] = {}
    for each in copies:
        if each.news.state_lost:
            detail = f"The workspace cannot be forked: {obstacle}. A copy of it failed."
            detail = " ".join([detail, *each.news.notices])
            raise Refusal("cannot_branch", detail, "Delete the value that cannot be loaded.")
        dropped |= each.news.dropped
    if dropped and not allow_dropping:
        raise _refusal_to_drop(obstacle, dropped)
    return tuple(dropped)


def _refusal_to_drop(obstacle: NotForked, dropped: dict[str, str]) -> Refusal:
    named = [f"{name} ({why})" for name, why in dropped.items()]
    if len(named) > _MOST_NAMED:
        named[_MOST_NAMED:] = [f"{len(named) - _MOST_NAMED} more"]
    loss = f"would drop {', '.join(named)}"
    return _refusal(obstacle, loss, "Delete those variables", list(dropped))


def _refusal(obstacle: NotForked, loss: str, fix: str, dropped: list[str] | None = None) -> Refusal:
    """Return a refusal that says why there is no fork, what a copy lacks, and each way out."""
    detail = f"The workspace cannot be forked: {obstacle}. A copy {loss}."
    for_copy = f"{fix}, or give `allow_dropping`."
    fixes = f"For a copy: {for_copy} For a fork: {obstacle.fix}." if obstacle.fix else for_copy
    return Refusal("cannot_branch", detail, fixes, dropped=dropped or [])
