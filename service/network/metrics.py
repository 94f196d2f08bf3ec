"""The proxy's figures for Prometheus. No label is a guest's text, such as a refused host."""

from prometheus_client import CollectorRegistry, Counter

from ...sandboxes.egress.access import Access, Carried, NetworkEvent, TurnedAway


class NetworkMetrics:
    """Counts connections, bytes and refusals."""

    def __init__(self, registry: CollectorRegistry) -> None:
        ours = {"namespace": "warmgraph", "subsystem": "network", "registry": registry}
        self._connections = Counter(
            "connections", "Requests and tunnels that have ended.", ("destination",), **ours
        )
        self._bytes = Counter("bytes", "What they carried.", ("destination", "direction"), **ours)
        self._refusals = Counter("refusals", "Requests refused.", ("principal",), **ours)

    def count(self, access: Access, event: NetworkEvent) -> None:
        """Count one event."""
        match event:
            case Carried(destination, sent, received):
                self._connections.labels(destination).inc()
                self._bytes.labels(destination, "sent").inc(sent)
                self._bytes.labels(destination, "received").inc(received)
            case TurnedAway():
                self._refusals.labels(access.principal).inc()
