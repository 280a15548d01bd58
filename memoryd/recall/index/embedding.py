"""Loading of the embedder without blocking searches, and embedding of the items that have no vector."""

import threading
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import batched, islice

import numpy as np
import structlog

from memoryd.core.config import Settings
from memoryd.core.errors import UnavailableError
from memoryd.core.text import estimate_tokens, split_by_tokens
from memoryd.core.types import MemoKind
from memoryd.llm.embedders import Embedder, get_embedder_name, load_embedder
from memoryd.recall.index.space_index import get_searchable_text
from memoryd.recall.index.vectors import quantize_vectors
from memoryd.store.database import Database
from memoryd.store.search import queries as store
from memoryd.store.search import vectors

log = structlog.get_logger()

RETRY_SECONDS = 15
_CHUNK_TOKENS = 128
_CHUNKS_PER_CALL = 32


def split_into_chunks(text: str) -> list[str]:
    """Split `text` into chunks of about equal size, so that its end has the same weight as its start."""
    tokens = estimate_tokens(text)
    if tokens <= _CHUNK_TOKENS:
        return [text or "-"]
    return list(split_by_tokens(text, tokens // (tokens // _CHUNK_TOKENS + 1) + 8))


def get_model_key(embedder: Embedder) -> tuple[str, int]:
    """Return the model label and width of `embedder`. Vectors with different labels are never compared."""
    return f"{embedder.name} {embedder.width}", embedder.width


class EmbeddingWorker:
    def __init__(self, db: Database, settings: Settings, embedder: Embedder | None) -> None:
        self._db, self._settings = db, settings
        self._embedder = embedder
        self._error_message: str | None = None
        self._retry_at = 0.0
        self._load_lock, self._step_lock = threading.Lock(), threading.Lock()
        self.closed = False

    @property
    def embedder(self) -> Embedder | None:
        """The embedder, loaded on first use if the model is available locally.

        A failed load is retried after `RETRY_SECONDS`.
        """
        # Block only for the first load attempt.
        if self._embedder is None and self._load_lock.acquire(blocking=self._error_message is None):
            try:
                if self._embedder is None and time.monotonic() >= self._retry_at:
                    with self.handle_failure():
                        self._embedder = load_embedder(self._settings, download=False)
                        self._error_message = None
            finally:
                self._load_lock.release()
        return self._embedder

    def load_or_download(self) -> Embedder:
        if embedder := self.embedder:
            return embedder
        self._error_message = "It is being downloaded."
        try:
            self._embedder, self._error_message = load_embedder(self._settings), None
        except UnavailableError as error:
            self._error_message = str(error)
            raise
        return self._embedder

    def get_status(self) -> str:
        name = get_embedder_name(self._settings.embedding).partition(":")[2]
        return (
            f"{name} is not in use, so recall runs on keywords. {self._error_message}"
            if self._error_message
            else name
        )

    @contextmanager
    def handle_failure(self) -> Iterator[None]:
        """Suppress an embedder failure in the block, and fall back to keyword search for `RETRY_SECONDS`."""
        try:
            yield
        except UnavailableError as error:
            if self._embedder:
                log.warning("embedder_failed", cause=str(error))
            self._embedder, self._error_message = None, str(error)
            self._retry_at = time.monotonic() + RETRY_SECONDS

    def count_pending(self, spaces: Collection[str] | None) -> int:
        embedder, name = self._embedder, get_embedder_name(self._settings.embedding)
        with self._db.read() as session:
            counts = vectors.count_by_model(session, spaces)
        if embedder:
            return sum(count for model, count in counts.items() if model != get_model_key(embedder)[0])
        return sum(count for model, count in counts.items() if (model or "").rpartition(" ")[0] != name)

    def embed_pending(self, limit: int, space: str | None, kinds: Sequence[str] = ("memo", "turn")) -> int:
        """Embed about `limit` chunks of pending items. Return the number of items embedded."""
        if not (embedder := self.embedder):
            return 0
        model = get_model_key(embedder)[0]
        claim_pending = partial(vectors.claim_pending_embeddings, self._db, model, kinds, space)
        if self._step_lock.locked():
            with claim_pending(1) as keys:
                if not keys:
                    return 0  # do not wait for a step that embeds other items
        with self._step_lock, claim_pending(limit) as keys:
            chunks_by_key = self._load_chunks(keys, limit) if keys else {}
            rows: list[bytes] = []
            with self.handle_failure():
                for batch in batched(
                    (text for texts in chunks_by_key.values() for text in texts), _CHUNKS_PER_CALL
                ):
                    if not self.closed:
                        rows += map(np.ndarray.tobytes, quantize_vectors(embedder.embed(batch)))
            if len(rows) < sum(map(len, chunks_by_key.values())):
                return 0
            by_space: dict[str, dict[vectors.VectorKey, bytes]] = defaultdict(dict)
            row_iterator = iter(rows)
            for key, texts in chunks_by_key.items():
                by_space[key.space][key] = b"".join(islice(row_iterator, len(texts)))
            for name, vectors_by_key in by_space.items():
                with self._db.write(name) as tx:
                    vectors.save_vectors(tx, model, vectors_by_key)
        return len(chunks_by_key)

    def _load_chunks(
        self, keys: Sequence[vectors.VectorKey], limit: int
    ) -> dict[vectors.VectorKey, list[str]]:
        # Load the texts after the keys, so that a concurrent edit invalidates the result.
        with self._db.read() as session:
            memos = store.fetch_memo_rows(session, [key.item_id for key in keys if key.of == "memo"])
        turns = store.fetch_live_turns(self._db, [key.item_id for key in keys if key.of == "turn"])
        texts = {("turn", turn_id): text for turn_id, text, *_ in turns}
        texts |= {("memo", memo.id): get_searchable_text(memo) for memo in memos}
        # A fact's first row is its whole text, followed by one row per cue.
        fact_chunks = {
            ("memo", memo.id): [memo.text or "-", *memo.data.get("cues", ())]
            for memo in memos
            if memo.kind == MemoKind.FACT
        }
        chunks_by_key = {}
        for key in keys:
            item = key.of, key.item_id
            chunks_by_key[key] = fact_chunks.get(item) or split_into_chunks(texts.get(item, ""))
            if (limit := limit - len(chunks_by_key[key])) <= 0:
                break
        return chunks_by_key
