"""Consolidation on request, and undo of a consolidation run."""

from memoryd.learn.scheduler import CompactReport, Learner
from memoryd.services.ingestion import IngestionService
from memoryd.services.views import RunView, build_run_view
from memoryd.store.database import Database
from memoryd.store.memos import runs
from memoryd.store.messages.extraction_queue import SpaceFilter


class ConsolidationService:
    def __init__(self, db: Database, learner: Learner, ingestion: IngestionService) -> None:
        self._db, self._learner, self._ingestion = db, learner, ingestion

    def compact_spaces(
        self, space_names: SpaceFilter = None, dry_run: bool = False, capped: bool = False
    ) -> CompactReport:
        """Ingest queued rows, then extract and consolidate `space_names`, or all spaces."""
        self._ingestion.ingest_pending_changes()
        return self._learner.compact_spaces(space_names, dry_run, capped)

    def undo_run(self, space: str, run_id: int | None = None) -> RunView:
        with self._db.write(space) as tx:
            return build_run_view(tx.session, runs.undo_run(tx, run_id))
