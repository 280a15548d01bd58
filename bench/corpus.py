"""Loading of labelled conversations, and construction of benchmark databases from them."""

import json
import pickle
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import batched
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory
from zoneinfo import ZoneInfo

import numpy as np

from memoryd.core.config import Settings
from memoryd.core.paths import HomePaths
from memoryd.core.text import collapse_whitespace, hash_text
from memoryd.core.types import Message
from memoryd.daemon.logging import set_up_logging
from memoryd.llm.embedders import Embedder, FloatArray, QueryVectors, load_embedder
from memoryd.memory import Memory
from memoryd.recall.engine import Recall
from memoryd.recall.index.vectors import normalize_rows


@dataclass(frozen=True)
class LabelledQuestion:
    query: str
    evidence: frozenset[str]


@dataclass(frozen=True)
class Conversation:
    name: str
    messages: list[Message]
    questions: list[LabelledQuestion]

    @property
    def dataset(self) -> str:
        return self.name.partition("-")[0]


def load_conversations(directory: Path) -> list[Conversation]:
    documents = [json.loads(path.read_text("utf-8")) for path in sorted(directory.glob("*.json"))]
    if not documents:
        raise SystemExit(f"{directory} holds no conversations; docs/benchmarks.md gives their format.")
    return [
        Conversation(
            document["name"],
            [
                Message(m["role"], m["content"], m["name"], datetime.fromisoformat(m["created_at"]), m["id"])
                for m in document["messages"]
            ],
            [LabelledQuestion(q["query"], frozenset(q["evidence"])) for q in document["questions"]],
        )
        for document in documents
    ]


def build_fallback_corpus() -> list[Conversation]:
    """Build an unlabelled conversation from Python's bundled documentation, for timing without `--data`."""
    sentences = re.findall(r"[A-Z][a-z][\w ,]{40,250}\.", collapse_whitespace(" ".join(topics.values())))
    questions = [LabelledQuestion(" ".join(text.split()[:10]) + "?", frozenset()) for text in sentences]
    return [Conversation("python", [Message("user", text) for text in sentences], questions)]


def generate_spliced_texts(chats: Sequence[Conversation], count: int) -> Iterator[tuple[str, str, str]]:
    """Yield `count` tuples (text, head, tail), where text joins halves of the real messages head and tail.

    The sequence is seeded, so a smaller `count` gives a prefix of a larger one.
    """
    rng = random.Random(0)
    word_lists = [message.content.split()[:60] for chat in chats for message in chat.messages]
    for _ in range(count):
        head, tail = rng.choices(word_lists, k=2)
        yield " ".join(head[: len(head) // 2 + 1] + tail[len(tail) // 2 :]), " ".join(head), " ".join(tail)


def build_long_chat(chats: Sequence[Conversation], count: int) -> list[Message]:
    """Return `count` spliced messages, in sessions of 40."""
    start = datetime(2020, 1, 1, tzinfo=UTC)
    return [
        Message(
            ("user", "assistant")[index % 2],
            text,
            None,
            start + timedelta(hours=index // 40 * 12, minutes=index % 40),
        )
        for index, (text, _, _) in enumerate(generate_spliced_texts(chats, count))
    ]


def sample_queries(chats: Sequence[Conversation], count: int = 300) -> list[str]:
    """Return up to `count` distinct queries, so that no result cache affects the timing."""
    distinct_queries = sorted({question.query for chat in chats for question in chat.questions})
    return random.Random(0).sample(distinct_queries, min(count, len(distinct_queries)))


class CachingEmbedder(Embedder):
    """Caches an embedder's vectors in a file, so that later runs take seconds."""

    def __init__(self, embedder: Embedder, directory: Path) -> None:
        self.name, self.width = embedder.name, embedder.width
        self._embedder, self._path = embedder, directory / f"embeddings-{hash_text(embedder.name)}.pickle"
        self._vectors = pickle.loads(self._path.read_bytes()) if self._path.exists() else {}
        self._saved_count = len(self._vectors)

    def embed(self, texts: Sequence[str]) -> FloatArray:
        if uncached_texts := [text for text in texts if text not in self._vectors]:
            self._vectors.update(
                zip(uncached_texts, self._embedder.embed(uncached_texts).astype(np.float16), strict=True)
            )
        return np.array([self._vectors[text] for text in texts], np.float32)

    def embed_words(self, words: Sequence[str]) -> QueryVectors:
        if (key := tuple(words)) not in self._vectors:
            self._vectors[key] = self._embedder.embed_words(words)
        return self._vectors[key]

    def save_cache(self) -> None:
        if len(self._vectors) > self._saved_count:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.write_bytes(pickle.dumps(self._vectors))


class SplicedTextEmbedder(Embedder):
    """Embeds a spliced text as the mean of its two source vectors, which takes seconds instead of minutes."""

    def __init__(self, chats: Sequence[Conversation], count: int, cache_directory: Path) -> None:
        self._base_embedder = CachingEmbedder(load_real_embedder(), cache_directory)
        self.name, self.width = self._base_embedder.name, self._base_embedder.width
        self._parents = {text: parents for text, *parents in generate_spliced_texts(chats, count)}
        self._base_embedder.embed(sorted({parent for pair in self._parents.values() for parent in pair}))
        self._base_embedder.save_cache()

    def embed(self, texts: Sequence[str]) -> FloatArray:
        return normalize_rows(
            np.array(
                [self._base_embedder.embed(self._parents.get(text, [text])).sum(axis=0) for text in texts]
            )
        )


def open_memory(directory: Path, embedder: Embedder | None = None) -> Memory:
    """Open a `Memory` in `directory` with default settings, except embedding and languages.

    It uses no LLM.
    """
    set_up_logging("error")
    return Memory(HomePaths.from_directory(directory), _build_settings(), embedder)


def load_real_embedder() -> Embedder:
    return load_embedder(_build_settings())


def _build_settings() -> Settings:
    environment_settings = Settings()
    return Settings.model_construct(
        timezone=ZoneInfo("UTC"),
        languages=environment_settings.languages,
        embedding=environment_settings.embedding,
    )


def add_messages(memory: Memory, space: str, messages: Iterable[Message]) -> None:
    for batch in batched(messages, 5000):
        memory.ingestion.add_messages(space, "main", batch)


def embed_all(memory: Memory) -> None:
    while memory.recall.index_pending(2000):
        pass


@contextmanager
def open_indexed_corpus(chats: Sequence[Conversation], cache_directory: Path) -> Iterator[Recall]:
    """Yield recall over a temporary database with one space per conversation and built-in extractor facts."""
    embedder = CachingEmbedder(load_real_embedder(), cache_directory)
    with TemporaryDirectory() as directory, closing(open_memory(Path(directory), embedder)) as memory:
        for chat in chats:
            add_messages(memory, chat.name, chat.messages)
        embed_all(memory)
        memory.consolidation.compact_spaces()
        embed_all(memory)
        yield memory.recall
    embedder.save_cache()
