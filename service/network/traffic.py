"""What one run has reached and been refused."""

from collections.abc import Callable

from ...sandboxes.egress.access import NetworkEvent, Reached, TurnedAway
from ..schema.replies import NetworkFields

# A guest chooses the hosts, so it must not be able to fill the record with them.
_MOST_REFUSALS = 32


class Traffic:
    """Gathers a run's events, each once. `on_new_event` is called when it has a new one."""

    def __init__(self, on_new_event: Callable[[], None] = lambda: None) -> None:
        self.reached: list[str] = []
        self.refused: list[TurnedAway] = []
        self._on_new_event = on_new_event

    def add(self, event: NetworkEvent) -> bool:
        """Keep an event, and return whether it was new."""
        match event:
            case Reached(destination) if destination not in self.reached:
                self.reached.append(destination)
            case TurnedAway() if event not in self.refused and len(self.refused) < _MOST_REFUSALS:
                self.refused.append(event)
            case _:
                return False
        self._on_new_event()
        return True

    def for_reply(self) -> NetworkFields:
        """Return the fields of a run's reply, leaving out those that are empty."""
        fields: NetworkFields = {}
        if self.reached:
            fields["reached"] = self.reached
        if self.refused:
            fields["refused"] = [{"host": host, "reason": reason} for host, reason in self.refused]
        return fields
