"""The composition root: it constructs the services that the fronts call, and keeps the database private.

Rarely used services are imported lazily, to keep start-up fast.
"""

from functools import cached_property
from typing import TYPE_CHECKING

from memoryd.core.config import Settings
from memoryd.core.paths import HomePaths
from memoryd.learn.budget.backlog import Backlog
from memoryd.learn.scheduler import Learner
from memoryd.llm.embedders import Embedder
from memoryd.recall.engine import Recall
from memoryd.services.consolidation import ConsolidationService
from memoryd.services.database import open_database
from memoryd.services.editor import MemoEditor
from memoryd.services.ingestion import IngestionService
from memoryd.services.queries import MemoQueries
from memoryd.services.sessions import BrowserSessionService
from memoryd.services.status import StatusService
from memoryd.services.tokens import TokenService
from memoryd.store.migrate import migrate_database

if TYPE_CHECKING:
    from memoryd.context.assembler import PromptAssembler
    from memoryd.services.agenda import AgendaService
    from memoryd.services.archive.service import ArchiveService
    from memoryd.services.forgetting.service import ErasureService
    from memoryd.services.importer import Importer
    from memoryd.services.lorebooks import LorebookService
    from memoryd.services.spaces import SpaceService
    from memoryd.services.watcher import SourceService
    from memoryd.sources.proxy.recorder import WindowRecorder


class Memory:
    def __init__(self, home: HomePaths, settings: Settings, embedder: Embedder | None = None) -> None:
        self.home, self.settings = home, settings
        self._db = open_database(home, settings)
        try:
            migrate_database(self._db, lambda: self.archive.create_migration_backup())
        except BaseException:
            self._db.close()
            raise
        self.recall = Recall(self._db, settings, home, embedder=embedder)
        self.learner = Learner(self._db, settings, self.recall)
        self.backlog = Backlog(self._db, self.learner.llm)
        self.queries = MemoQueries(self._db, settings)
        self.editor = MemoEditor(self._db)
        self.ingestion = IngestionService(self._db, self.learner.throttle)
        self.consolidation = ConsolidationService(self._db, self.learner, self.ingestion)
        self.tokens = TokenService(self._db)
        self.browser_sessions = BrowserSessionService(self._db)
        self.status = StatusService(self._db, settings, self.recall, self.learner, self.ingestion)

    @cached_property
    def context(self) -> PromptAssembler:
        from memoryd.context.assembler import PromptAssembler

        return PromptAssembler(self._db, self.settings, self.recall)

    @cached_property
    def agenda(self) -> AgendaService:
        from memoryd.services.agenda import AgendaService

        return AgendaService(self._db, self.settings, self.recall)

    @cached_property
    def lorebooks(self) -> LorebookService:
        from memoryd.services.lorebooks import LorebookService

        return LorebookService(self._db)

    @cached_property
    def spaces(self) -> SpaceService:
        from memoryd.services.spaces import SpaceService

        return SpaceService(self._db)

    @cached_property
    def forgetting(self) -> ErasureService:
        from memoryd.services.forgetting.service import ErasureService

        return ErasureService(self._db, self.home, self.recall)

    @cached_property
    def archive(self) -> ArchiveService:
        from memoryd.services.archive.service import ArchiveService

        return ArchiveService(self._db, self.home)

    @cached_property
    def importer(self) -> Importer:
        from memoryd.services.importer import Importer

        return Importer(self._db, self.settings, self.archive, self.lorebooks, self.spaces)

    @cached_property
    def sources(self) -> SourceService:
        from memoryd.services.watcher import SourceService

        # The lambda defers the import of the erasure service until a source needs it.
        return SourceService(
            self._db, self.settings, lambda space, ids: self.forgetting.erase_turns(space, ids)
        )

    @cached_property
    def recorder(self) -> WindowRecorder:
        from memoryd.sources.proxy.recorder import WindowRecorder

        return WindowRecorder(self._db)

    def close(self) -> None:
        self.learner.close()
        self.ingestion.close()
        if "context" in vars(self):
            self.context.close()
        self.recall.close()
        self._db.close()
