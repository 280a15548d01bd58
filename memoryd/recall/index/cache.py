"""A size-limited LRU cache of search indexes, and the index files that make large ones fast to open."""

import json
import os
import sys
import threading
from collections import OrderedDict
from contextlib import suppress
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import IO
from zipfile import BadZipFile

import numpy as np
import structlog
from numpy.lib.npyio import NpzFile
from numpy.typing import NDArray

from memoryd.core.text import hash_text
from memoryd.recall.index.postings import InvertedIndex, PostingsSegment
from memoryd.recall.index.space_index import SpaceIndex
from memoryd.recall.index.terms import Lexicon
from memoryd.recall.index.vectors import VectorRows
from memoryd.store.database import Database
from memoryd.store.search import queries as store

log = structlog.get_logger()

_FORMAT_VERSION = 3  # increment when the file layout or term generation changes
_MIN_CHANGES_TO_SAVE = 2000  # fewer changes are fast to replay from the database
_CAN_DELETE_MAPPED_FILES = sys.platform != "win32"


def _map_vector_rows(file: IO[bytes], row_count: int, width: int) -> NDArray[np.int8]:
    """Map the rows at the start of `file`, or read them if a mapping would stop `forget` from deleting it."""
    if _CAN_DELETE_MAPPED_FILES:
        return np.asarray(np.memmap(file, np.int8, "r", shape=(row_count, width)))
    file.seek(0)
    rows: NDArray[np.int8] = np.frombuffer(file.read(row_count * width), np.int8)
    return rows.reshape(row_count, width)


def _write_index_file(index: SpaceIndex, path: Path) -> None:
    """Atomically write `index` to `path`.

    The file has raw vector rows for memory mapping, then a zip archive of the other arrays.
    """
    vectors, segment = index.vectors, index.postings.merge_segments()
    header = {
        "basis": [_FORMAT_VERSION, index.epoch, index.lexicon.codes],
        "revision": index.revision,
        "names": list(index.speaker_terms.items()),
        "vectors": [vectors.model, vectors.width, vectors.revision],
    }
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    for stale_temporary_file in path.parent.glob(f"{path.name}.*"):
        stale_temporary_file.unlink(missing_ok=True)
    with NamedTemporaryFile(dir=path.parent, prefix=f"{path.name}.", delete=False) as file:
        try:
            for part in vectors.iter_segments():
                file.write(part.data)
            np.savez(
                file,
                header=np.frombuffer(json.dumps(header).encode(), np.uint8),
                items=index.items,
                terms=segment.terms,
                entries=segment.entries,
                owners=vectors.item_slots[: vectors.count],
                lengths=vectors.norms[: vectors.count],
                total=vectors.unit_vector_sum,
            )
            file.flush()
            os.fsync(file.fileno())
            if vectors.count:
                vectors.set_mapped_rows(_map_vector_rows(file, vectors.count, vectors.width))
            file.close()  # Windows cannot rename or delete an open file
            Path(file.name).replace(path)
        finally:
            with suppress(OSError):  # on a full disk, the flush fails again
                file.close()
            Path(file.name).unlink(missing_ok=True)


def _read_index_file(index: SpaceIndex, path: Path, revision: int) -> None:
    """Load the empty `index` from `path`.

    Delete the file instead if its format, epoch or languages differ, or it is newer than `revision`.
    """
    with path.open("rb") as file, NpzFile(file) as archive:
        header = json.loads(archive["header"].tobytes())
        if (
            header["basis"] != [_FORMAT_VERSION, index.epoch, index.lexicon.codes]
            or header["revision"] > revision
        ):
            file.close()
            path.unlink(missing_ok=True)
            return
        model, width, vectors_revision = header["vectors"]
        vectors = VectorRows(model, width)
        vectors.item_slots = archive["owners"]
        vectors.norms = archive["lengths"]
        vectors.unit_vector_sum = archive["total"]
        vectors.revision = vectors_revision
        if row_count := len(vectors.item_slots):
            vectors.set_mapped_rows(_map_vector_rows(file, row_count, width))
        postings = InvertedIndex(PostingsSegment(archive["terms"], archive["entries"]))
        items = archive["items"]
    index.vectors, index.postings, index.speaker_terms = vectors, postings, dict(header["names"])
    index.set_items(items)
    index.revision = header["revision"]


class IndexCache:
    def __init__(self, db: Database, directory: Path, lexicon: Lexicon, max_bytes: int) -> None:
        self._db, self._directory, self._lexicon, self._max_bytes = db, directory, lexicon, max_bytes
        self._open_indexes: OrderedDict[str, SpaceIndex] = OrderedDict()  # least recently used first
        self._sizes: dict[str, int] = {}
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(self._sizes.values())

    def get_current_index(self, space: store.SpaceVersion, model: tuple[str, int] | None) -> SpaceIndex:
        """Return the index of `space`, updated to `space.revision`."""
        with self._lock:
            index = self._open_indexes.get(space.name)
            if index is None or index.epoch != space.epoch:
                index = self._open_indexes[space.name] = SpaceIndex(space.name, space.epoch, self._lexicon)
            self._open_indexes.move_to_end(space.name)
        with index.lock:
            if not index.revision:
                self._load_index(index, space.revision)
            index.apply_changes(self._db, space.revision, model)
        if self._sizes.get(space.name) != index.nbytes:
            self._evict_over_limit(index)
        return index

    def save_if_due(self, index: SpaceIndex) -> None:
        if index.unsaved_count >= max(_MIN_CHANGES_TO_SAVE, len(index.items) // 10):
            self._save_index(index)

    def drop_index(self, space: str) -> None:
        with self._lock:
            self._open_indexes.pop(space, None)
            self._sizes.pop(space, None)
        for path in self._directory.glob(f"{self._get_path(space).name}*"):
            path.unlink(missing_ok=True)

    def close(self) -> None:
        with self._lock:
            open_indexes = list(self._open_indexes.values())
            self._open_indexes.clear()
            self._sizes.clear()
        for index in open_indexes:
            self._save_index(index)

    def _get_path(self, space: str) -> Path:
        return self._directory / hash_text(space)

    def _evict_over_limit(self, active_index: SpaceIndex) -> None:
        """Evict least recently used indexes until the cache fits its limit.

        `active_index` stays even if it alone exceeds it.
        """
        evicted = []
        with self._lock:
            if self._open_indexes.get(active_index.space) is active_index:
                self._sizes[active_index.space] = active_index.nbytes
            excess_bytes = sum(self._sizes.values()) - self._max_bytes
            while excess_bytes > 0 and len(self._open_indexes) > 1:
                space, index = self._open_indexes.popitem(last=False)
                excess_bytes -= self._sizes.pop(space, 0)
                evicted.append(index)
        for index in evicted:
            self._save_index(index)

    def _load_index(self, index: SpaceIndex, revision: int) -> None:
        try:
            _read_index_file(index, self._get_path(index.space), revision)
        except FileNotFoundError:
            pass
        except (OSError, ValueError, KeyError, EOFError, BadZipFile) as error:
            log.warning("index_unreadable", error=type(error).__name__)

    def _save_index(self, index: SpaceIndex) -> None:
        if index.unsaved_count < _MIN_CHANGES_TO_SAVE:
            return
        path = self._get_path(index.space)
        with index.lock:
            index.unsaved_count = 0
            try:
                _write_index_file(index, path)
            except OSError as error:
                log.warning("index_not_saved", error=error.strerror)
        # Another thread or process may have erased something since this index was built.
        space = store.get_space_version(self._db, index.space)
        if space is None or space.epoch != index.epoch:
            path.unlink(missing_ok=True)
