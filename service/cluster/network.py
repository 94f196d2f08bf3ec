"""A node has a proxy of its own, which asks the front about each connection."""

from ...sandboxes.egress.access import Access, Grant, NetworkEvent
from ...sandboxes.egress.origins import Origin
from .events import THE_NODE, EventQueue


class FrontGatekeeper:
    """The `Gatekeeper` of a node's proxy."""

    def __init__(self, events: EventQueue) -> None:
        self._events = events

    async def judge(self, access: Access, target: Origin | str) -> Grant:
        """Return the front's grant, or raise its refusal."""
        return await self._events.ask(THE_NODE, "judge", access, target)

    async def note(self, access: Access, event: NetworkEvent) -> None:
        """Wait until the front has an event on record."""
        await self._events.ask(THE_NODE, "note", access, event)
