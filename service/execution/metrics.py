"""The service's figures for Prometheus. Every label has few values, and none is a caller's text."""

from bisect import bisect_left
from collections import Counter as Tally
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from math import inf

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.utils import floatToGoString

from ...kg import Journal, KnowledgeGraph, OpenWorkspace
from ..rungs.protocol import Rungs
from ..schema.replies import Timings
from .queue import Queue

_SECONDS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 1, 2.5, 10, 30, 120, 600)
_PHASES = ("plan", "queue", "warm", "run", "total")
# The label for an eviction, by words in the sentence that gives its reason. Any other is "fault".
_REASONS = {
    "rollover": ("was replaced",),
    "max_age": ("maximum age",),
    "idle": ("was idle", "no workspace", "no open workspace"),
    "capacity": ("registry was full",),
    "memory": ("memory was needed", "paid for its memory"),
    "reaped": ("operator reaped",),
    "revoked": ("revoked",),
    "outdated": ("its snapshot was", "interpreter or its packages"),
}


class Metrics:
    """Counts runs and evictions, and reads the gauges when Prometheus asks."""

    def __init__(
        self,
        graph: KnowledgeGraph,
        rungs: Rungs,
        queue: Queue,
        journal: Journal,
        workspaces: Callable[[], Sequence[OpenWorkspace]],
    ) -> None:
        self._graph, self._rungs, self._queue = graph, rungs, queue
        self._journal = journal
        self._workspaces = workspaces
        self.registry = CollectorRegistry()
        ours = {"namespace": "warmgraph", "registry": self.registry}
        self._runs = Counter("runs", "Runs that have ended.", ("rung", "status"), **ours)
        self._warm = Counter("warm_runs", "Runs that waited for no warm-up.", **ours)
        self._evictions = Counter("evictions", "Parents ended.", ("rung", "reason"), **ours)
        # The library's own histogram would take a tenth of the service's time for a run.
        self._buckets = {f"{phase}_ms": [0] * (len(_SECONDS) + 1) for phase in _PHASES}
        self._seconds = dict.fromkeys(self._buckets, 0.0)
        self._all = self._all_warm = 0
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def add_gauge(self, name: str, meaning: str, read: Callable[[], float]) -> None:
        """Add a gauge that is read when Prometheus asks."""
        Gauge(name, meaning, namespace="warmgraph", registry=self.registry).set_function(read)

    def ran(self, runs: Sequence[tuple[str, str, Timings]]) -> None:
        """Count runs that have ended. Each is a rung, a status and the timings."""
        for labels, count in Tally([(rung, status) for rung, status, _ in runs]).items():
            self._runs.labels(*labels).inc(count)
        warm = [timings["warm_ms"] for _, _, timings in runs].count(0)
        self._warm.inc(warm)
        self._all += len(runs)
        self._all_warm += warm
        for timing, counts in self._buckets.items():
            times = [timings[timing] / 1000 for _, _, timings in runs]
            self._seconds[timing] += sum(times)
            for seconds in times:
                counts[bisect_left(_SECONDS, seconds)] += 1

    def evicted(self, rung: str, reason: str) -> None:
        """Count a parent that has ended, under the kind of its reason."""
        kinds = (kind for kind, words in _REASONS.items() if any(w in reason for w in words))
        self._evictions.labels(rung, next(kinds, "fault")).inc()

    def _phase_histogram(self) -> Metric:
        family = HistogramMetricFamily("warmgraph_phase_seconds", "A run's time.", labels=["phase"])
        bounds = [floatToGoString(each) for each in (*_SECONDS, inf)]
        for phase, (timing, counts) in zip(_PHASES, self._buckets.items(), strict=True):
            buckets = list(zip(bounds, accumulate(counts), strict=True))
            family.add_metric([phase], buckets, self._seconds[timing])
        return family

    def collect(self) -> Iterator[Metric]:
        """Yield the runs' times, and the gauges of the queue, workspaces, history and rungs."""
        yield self._phase_histogram()
        workspaces = self._workspaces()
        journal = self._journal
        for name, meaning, value in (
            ("warm_hit_ratio", "Of all runs since the start.", self._all_warm / (self._all or 1)),
            ("queue_depth", "Requests that wait for a turn or a warm-up.", self._queue.waiting),
            ("running", "Runs under way.", self._queue.running),
            ("workspaces", "Open workspaces.", len(workspaces)),
            ("history_unwritten_bytes", "What the disk has refused.", len(journal.unwritten)),
            (
                "history_complete_since_seconds",
                "In Unix time.",
                journal.complete_since(journal.gaps()),
            ),
        ):
            yield GaugeMetricFamily(f"warmgraph_{name}", meaning, value)
        for name, meaning, of in (
            ("principal_workspaces", "A principal's open workspaces.", lambda each: 1),
            ("workspace_memory_bytes", "What they hold.", lambda each: each.memory_bytes),
        ):
            family = GaugeMetricFamily(f"warmgraph_{name}", meaning, labels=["principal"])
            for key, owner in self._graph.owners.items():
                family.add_metric([owner.name], sum(of(w) for w in workspaces if w.owner == key))
            yield family
        rungs = self._graph.routes.rungs()
        count, held = Tally[str](), Tally[str]()
        for parent in self._rungs.parents:
            count[parent.rung] += 1
            held[parent.rung] += parent.handle.memory_bytes
        for name, meaning, of in (
            ("parents", "Live parents.", lambda rung: count[rung.name]),
            ("parent_memory_bytes", "What live parents hold.", lambda rung: held[rung.name]),
            ("rung_available", "1 if it is up.", lambda rung: rung.available and rung.enabled),
            ("rung_reward", "The moving average of its health.", lambda rung: rung.reward),
        ):
            family = GaugeMetricFamily(f"warmgraph_{name}", meaning, labels=["rung"])
            for rung in rungs:
                family.add_metric([rung.name], of(rung))
            yield family
        if (nodes := self._rungs.nodes()) is not None:
            yield GaugeMetricFamily("warmgraph_nodes", "Nodes that are serving.", len(nodes))
            for name in ("cpus", "running", "workspaces", "parents", "memory_bytes"):
                family = GaugeMetricFamily(f"warmgraph_node_{name}", "Of a node.", labels=["node"])
                for node, status in nodes.items():
                    family.add_metric([node], status[name])
                yield family
