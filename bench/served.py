"""A cached database with one long chat, and a daemon subprocess that serves it."""

import json
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import sqlalchemy as sa
from sqlmodel import select

from bench import corpus
from bench.database import get_database
from memoryd.core.paths import HomePaths, get_bundled_directory
from memoryd.core.text import hash_text
from memoryd.core.types import DEFAULT_SPACE, ExtractionState, MemoKind
from memoryd.memory import Memory
from memoryd.store.database import iter_chunks
from memoryd.store.memos import memos
from memoryd.store.tables import Memo, Turn

MEMORYD_COMMAND = [sys.executable, "-m", "memoryd"]


def get_cache_path(chats: Sequence[corpus.Conversation], size: int, cache_directory: Path) -> Path:
    return cache_directory / "speed" / f"{size}-{hash_text(' '.join(chat.name for chat in chats))[:8]}"


def _add_synthetic_facts(memory: Memory) -> None:
    """Store every fourth message as a fact, about the built-in extractor's rate, without running it."""
    with get_database(memory).write(DEFAULT_SPACE) as tx:
        tx.execute(sa.update(Turn).values(work=ExtractionState.DONE))
        for turns in iter_chunks(tx.session.exec(select(Turn).where(Turn.id % 4 == 1)).all()):
            common_fields = {
                "space": tx.space,
                "kind": MemoKind.FACT,
                "said_at": 0,
                "subject": "User",
                "reviewed": True,
            }
            memos.add_memos(tx, [(Memo(text=turn.text, **common_fields), [turn]) for turn in turns])


@contextmanager
def create_long_chat_home(
    chats: Sequence[corpus.Conversation], size: int, cache_directory: Path
) -> Iterator[Path]:
    """Yield a temporary copy of a cached home directory with `size` embedded and extracted messages."""
    schema_hash = hash_text(
        "".join(
            path.read_text() for path in sorted(get_bundled_directory("migrations").glob("versions/*.py"))
        )
    )
    cached_home = get_cache_path(chats, size, cache_directory) / f"home-{schema_hash[:8]}"
    if not cached_home.exists():
        print(f"Storing {size:,} messages, once, in {cache_directory}", file=sys.stderr)
        shutil.rmtree(partial_home := cached_home.with_name("draft"), ignore_errors=True)
        with closing(
            corpus.open_memory(partial_home, corpus.SplicedTextEmbedder(chats, size, cache_directory))
        ) as memory:
            corpus.add_messages(memory, DEFAULT_SPACE, corpus.build_long_chat(chats, size))
            _add_synthetic_facts(memory)
            corpus.embed_all(memory)
            memory.consolidation.compact_spaces()
        partial_home.rename(cached_home)
    with TemporaryDirectory() as temporary_directory:
        home = Path(shutil.copytree(cached_home, Path(temporary_directory, "home")))
        # Search once so that the index is on disk, as it is after any earlier run of this version.
        with closing(corpus.open_memory(home)) as memory:
            memory.recall.search(DEFAULT_SPACE, "warm")
        yield home


class BenchmarkDaemon:
    def __init__(self, home: Path) -> None:
        inherited_variables = {
            name: value
            for name, value in os.environ.items()
            if not re.match("MEMORYD_(?!EMBEDDING|LANG)", name)
        }
        self.environment = inherited_variables | {"MEMORYD_HOME": str(home)}
        null_streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(
            [*MEMORYD_COMMAND, "run", "--port", "0"], env=self.environment, **null_streams
        )
        while not HomePaths.from_directory(home).address_path.exists():
            if self.process.poll() is not None:
                raise SystemExit("The daemon did not start. Try `memoryd run`.")
            time.sleep(0.01)
        self._address = json.loads(HomePaths.from_directory(home).address_path.read_bytes())
        self._connection = self.open_connection()

    def open_connection(self) -> HTTPConnection:
        return HTTPConnection(self._address["host"], self._address["port"])

    def call_api(self, path: str, body: Any = None, connection: HTTPConnection | None = None) -> Any:
        connection = connection or self._connection
        headers = {"Authorization": f"Bearer {self._address['token']}", "Content-Type": "application/json"}
        connection.request(
            "GET" if body is None else "POST",
            path,
            None if body is None else json.dumps(body).encode(),
            headers,
        )
        response = connection.getresponse()
        response_body = json.loads(response.read())
        if response.status != 200:
            raise SystemExit(f"{path} returned HTTP {response.status}: {response_body}")
        return response_body

    def recall_hits(self, query: str) -> list[dict[str, Any]]:
        return self.call_api("/v1/recall", {"query": query})["hits"]

    def reset_connection(self) -> None:
        """Close the connection so that the next request reopens it. The server drops idle connections."""
        self._connection.close()

    def close(self) -> None:
        self.process.terminate()
        self.process.wait()
