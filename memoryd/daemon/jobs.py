"""The daemon's background jobs."""

import threading
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import structlog
from apscheduler.schedulers.background import BackgroundScheduler
from apscheduler.triggers.base import BaseTrigger

from memoryd.core.errors import MemorydError, UnavailableError
from memoryd.memory import Memory

log = structlog.get_logger()

_MODEL_RETRY_SECONDS = 300
_CLOCK_CHECK_SECONDS = 5
_STOP_TIMEOUT_SECONDS = 8


class _RelativeIntervalTrigger(BaseTrigger):  # type: ignore[misc]
    """Fires one interval after now.

    APScheduler's own iterates over missed runs: millions after a clock jump.
    """

    def __init__(self, seconds: float) -> None:
        self._interval = timedelta(seconds=seconds)

    def get_next_fire_time(self, previous_fire_time: datetime | None, now: datetime) -> datetime:
        return now + self._interval


class JobScheduler:
    """Runs the background jobs. Each polls for due work, so suspend, downtime and clock changes lose none."""

    def __init__(self, memory: Memory) -> None:
        self._memory = memory
        self._stopping = memory.learner.throttle.stop_event
        self._running_jobs: set[str] = set()
        defaults = {"misfire_grace_time": None, "coalesce": True, "max_instances": 1}
        self._scheduler = BackgroundScheduler(job_defaults=defaults, timezone=UTC)
        learner = memory.learner
        jobs: dict[str, tuple[Callable[[], None], float]] = {
            "intake": (self._run_ingestion, 0.7),
            "indexing": (self._run_indexing, 10),
            "extraction": (self._run_extraction, min(5, max(0.5, memory.settings.learn.idle_seconds / 4))),
            "consolidation": (learner.consolidate_due_spaces, 30),
        }
        for name, (job, seconds) in jobs.items():
            self._scheduler.add_job(self._run_job, _RelativeIntervalTrigger(seconds), (name, job), id=name)
        # Their results depend on the embedder. `_initialize_jobs` resumes them after the first load attempt.
        for name in ("extraction", "consolidation"):
            self._scheduler.pause_job(name)

    def start(self) -> None:
        self._scheduler.start()
        threading.Thread(target=self._initialize_jobs, name="prepare", daemon=True).start()
        threading.Thread(target=self._watch_clock, name="clock", daemon=True).start()
        threading.Thread(
            target=self._memory.sources.watch_sources, args=(self._stopping,), name="sources", daemon=True
        ).start()

    def stop(self) -> None:
        self._memory.learner.close()
        self._scheduler.shutdown(wait=False)
        deadline = time.monotonic() + _STOP_TIMEOUT_SECONDS
        while self._running_jobs and time.monotonic() < deadline:
            time.sleep(0.02)

    def _trigger_jobs(self, *names: str) -> None:
        """Run the jobs `names` now, or all jobs by default. This also resumes a paused job."""
        for name in names or [job.id for job in self._scheduler.get_jobs()]:
            if name not in self._running_jobs and not self._stopping.is_set():
                self._scheduler.modify_job(name, next_run_time=datetime.now(UTC))

    def _run_job(self, name: str, job: Callable[[], None]) -> None:
        self._running_jobs.add(name)
        job_errors = self._memory.status.job_errors
        try:
            job()
            job_errors.pop(name, None)
        except MemorydError as error:
            if job_errors.get(name) != str(error) and not self._stopping.is_set():
                log.warning("job_failed", job=name, cause=str(error))
            job_errors[name] = str(error)
        except Exception as error:
            log.exception("job_crashed", job=name)
            job_errors[name] = f"An unexpected {type(error).__name__}. The daemon's log says where."
        finally:
            self._running_jobs.discard(name)

    def _run_ingestion(self) -> None:
        if self._memory.ingestion.ingest_pending_changes(wait_for_lock=False):
            self._trigger_jobs("indexing")

    def _run_extraction(self) -> None:
        # The built-in extractor also uses the embedder, and indexing has priority.
        if self._memory.learner.llm or "indexing" not in self._running_jobs:
            self._memory.learner.extract_due_chats()

    def _run_indexing(self) -> None:
        while not self._stopping.is_set() and self._memory.recall.index_pending():
            pass

    def _initialize_jobs(self) -> None:
        """Release stale SQLite leases, then load the embedder, retrying until the daemon stops."""
        self._memory.learner.release_stale_leases()
        while True:
            try:
                self._memory.recall.load_embedder()
                self._memory.recall.load_situations()
                return
            except UnavailableError as error:
                log.warning("embedder_unavailable", cause=str(error))
            finally:
                self._trigger_jobs()
            if self._stopping.wait(_MODEL_RETRY_SECONDS):
                return

    def _watch_clock(self) -> None:
        """Reschedule jobs after a backward jump of the wall clock, which would delay them."""
        while not self._stopping.wait(_CLOCK_CHECK_SECONDS):
            for job in self._scheduler.get_jobs():
                now = datetime.now(UTC)
                if job.next_run_time and job.next_run_time > job.trigger.get_next_fire_time(None, now):
                    job.modify(next_run_time=now)
