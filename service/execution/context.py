"""The settings and services that all runs share."""

from functools import lru_cache
from math import inf

from ...kg import KnowledgeGraph
from ...sandboxes.host import capacity
from ...sandboxes.protocol import (
    MIB,
    Limits,
)
from ..access.memory_quota import MemoryQuotas
from ..callbacks.helpers import Helpers
from ..network.gate import NetworkGate
from ..schema.parsing import Parser
from ..schema.reading import refuse_large_code
from ..schema.refusals import Refusal
from ..schema.requests import CallRequest
from ..schema.text import source_bytes
from ..settings import Settings
from .memory import MemoryBudget
from .recorder import Recorder
from .reports import Reports


class RunContext:
    """The parts of the service that a `Run` uses, and the operator's limits on a request."""

    def __init__(
        self,
        settings: Settings,
        graph: KnowledgeGraph,
        helpers: Helpers,
        reports: Reports,
        quotas: MemoryQuotas,
        recorder: Recorder,
        gate: NetworkGate,
        parser: Parser,
    ) -> None:
        self.settings, self.graph, self.helpers, self.reports = settings, graph, helpers, reports
        self.recorder, self.quotas, self.parser = recorder, quotas, parser
        self.limits = lru_cache(maxsize=64)(self._limits)
        self.gate = gate
        if settings.ray is None:
            self._host_memory = capacity.memory_bytes()
            self.memory = MemoryBudget(capacity.available_bytes, host_bytes=self._host_memory)
        else:  # runs use the nodes' memory, and each node has a budget of its own
            self._host_memory = 1 << 60
            self.memory = MemoryBudget(lambda: inf)

    def _limits(self, memory_mb: int, timeout_s: float = 30, cpu_s: float | None = None) -> Limits:
        """Return a run's limits: these, and the operator's."""
        return Limits(
            timeout_s=timeout_s,
            cpu_s=cpu_s,
            memory_bytes=min(memory_mb * MIB, self._host_memory),
            processes=self.settings.max_processes,
            output_bytes=self.settings.max_output_bytes,
            fetch_bytes=self.settings.max_fetch_bytes,
            calls=self.settings.max_calls,
        )

    def checked_source(self, request: CallRequest) -> bytes:
        """Return the bytes of main.py, or refuse a request whose code or files are too large."""
        source, settings = source_bytes(request.code), self.settings
        refuse_large_code(len(source), settings.max_code_bytes)
        files = request.files.values()
        if files and sum(len(file.content) for file in files) > settings.max_disk_bytes:
            detail = f"The files do not fit in a run's {settings.max_disk_bytes} bytes of disk."
            raise Refusal("files_too_large", detail, "Have the operator --mount them.")
        return source
