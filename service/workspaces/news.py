"""The losses that a workspace has yet to report to its caller."""

from dataclasses import dataclass, field

from ..schema.replies import ExecuteReply

_MOST_NOTICES = 20


@dataclass(slots=True)
class News:
    """What a workspace has lost since its last call. The next call's reply says so."""

    state_lost: bool = False
    dropped: dict[str, str] = field(default_factory=dict)  # variables, each with the reason
    commands_ended: list[str] = field(default_factory=list)  # their ids
    notices: list[str] = field(default_factory=list)

    def lose_state(self, reason: str) -> None:
        """Note that all the variables are gone."""
        self.state_lost, self.dropped = True, {}
        self.notices.append(f"The variables are lost, and the files are kept: {reason}.")

    def lose_files(self, left_out: str | None) -> None:
        """Note the loss of what a save left out, if it left anything out."""
        if left_out:
            self.notices.append(f"Its {left_out}, could not be saved and are lost.")

    def add(self, later: "News") -> None:
        """Add what has been lost since."""
        self.state_lost |= later.state_lost
        self.dropped = {} if later.state_lost else self.dropped | later.dropped
        self.commands_ended += later.commands_ended
        self.notices = [*self.notices, *later.notices][-_MOST_NOTICES:]

    def add_to(self, reply: ExecuteReply) -> None:
        """Put the news in a call's reply."""
        reply["state_lost"], reply["dropped"] = self.state_lost, list(self.dropped)
        if self.commands_ended:
            reply["commands_ended"] = self.commands_ended
        if self.notices or self.dropped:
            dropped = [f"{name} was not kept: {why}." for name, why in self.dropped.items()]
            reply["notices"] = [*self.notices, *dropped[:_MOST_NOTICES]]
