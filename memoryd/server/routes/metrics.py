"""The Prometheus metrics route."""

from collections.abc import Iterator

from fastapi import APIRouter, Request, Response
from prometheus_client import (
    CONTENT_TYPE_LATEST,
    CollectorRegistry,
    Metric,
    ProcessCollector,
    generate_latest,
)
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from memoryd.core.errors import UnavailableError
from memoryd.memory import Memory
from memoryd.server.auth import AccessDep, MemoryDep

router = APIRouter(tags=["work"])


class _StatusCollector(Collector):
    def __init__(self, memory: Memory) -> None:
        self._memory = memory

    def collect(self) -> Iterator[Metric]:
        try:
            database_metrics = list(self._collect_database_metrics())
        except UnavailableError:
            database_metrics = []
        yield from database_metrics
        yield GaugeMetricFamily("memoryd_database_up", "The database can be read", bool(database_metrics))
        has_embedder = self._memory.recall.embedder is not None
        yield GaugeMetricFamily("memoryd_embedder_up", "Recall has more than keywords", has_embedder)

    def _collect_database_metrics(self) -> Iterator[Metric]:
        """Yield the metrics read from the database, which are equal for all daemons that share it."""
        status = self._memory.status.get_status()
        for name, description, value in (
            ("messages", "Messages stored", status.messages),
            ("unindexed_messages", "Messages that still lack vectors", status.unindexed),
            ("pending_messages", "Messages not yet extracted", status.pending),
            ("held_messages", "Pending messages that await acceptance", status.held),
            ("failed_messages", "Messages that failed extraction", status.failed),
            ("problems", "Active problems that `memoryd status` describes", len(status.problems)),
        ):
            yield GaugeMetricFamily(f"memoryd_{name}", description, value)
        tokens = CounterMetricFamily("memoryd_llm_tokens", "Tokens spent", labels=["job", "direction"])
        for job, (prompt, completion) in self._memory.queries.get_token_usage().items():
            tokens.add_metric([job, "prompt"], prompt)
            tokens.add_metric([job, "completion"], completion)
        yield tokens
        events = CounterMetricFamily("memoryd_events", "The counts that `status` shows", labels=["event"])
        for event, count in status.counters.items():
            events.add_metric([event], count)
        yield events


@router.get("/metrics", response_class=Response)
def get_metrics(request: Request, memory: MemoryDep, access: AccessDep) -> Response:
    """Backlog, failures, tokens and latency, in Prometheus's text format."""
    access.require_owner()
    registry = CollectorRegistry()
    ProcessCollector(registry=registry)
    registry.register(_StatusCollector(memory))
    registry.register(request.app.state.latency)
    return Response(generate_latest(registry), media_type=CONTENT_TYPE_LATEST)
