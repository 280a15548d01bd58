"""An inverted index that scores by BM25 (Robertson and Zaragoza, 2009, with Lucene's idf)."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
from numpy.typing import NDArray

K1 = 0.6  # low, since repeating a word in a chat message adds little
B = 0.4  # low, since a longer chat message usually has more content

_POSTING_DTYPE = np.dtype([("slot", "i4"), ("count", "u2"), ("length", "u2")])
_MERGE_THRESHOLD = 20_000


@dataclass(frozen=True)
class PostingsSegment:
    """Postings sorted by term, then by slot."""

    terms: NDArray[np.uint32]
    entries: NDArray[Any]

    def merge_with(self, newer_segment: PostingsSegment) -> PostingsSegment:
        insert_indexes = self.terms.searchsorted(newer_segment.terms, "right")
        entries = np.insert(self.entries.view("u8"), insert_indexes, newer_segment.entries.view("u8")).view(
            _POSTING_DTYPE
        )
        return PostingsSegment(np.insert(self.terms, insert_indexes, newer_segment.terms), entries)


_EMPTY_SEGMENT = PostingsSegment(np.empty(0, np.uint32), np.empty(0, _POSTING_DTYPE))


@dataclass(frozen=True)
class TermMatches:
    """Parallel arrays with one element per pair of a query term and an item that contains it."""

    term: NDArray[np.intp]  # position in the query
    slot: NDArray[np.intp]
    score: NDArray[np.float32]


class InvertedIndex:
    """A main segment and a small one for new postings, so that appending is cheap at any index size."""

    def __init__(self, main_segment: PostingsSegment = _EMPTY_SEGMENT) -> None:
        self._main_segment, self._recent_segment = main_segment, _EMPTY_SEGMENT

    @property
    def nbytes(self) -> int:
        return sum(
            segment.terms.nbytes + segment.entries.nbytes
            for segment in (self._main_segment, self._recent_segment)
        )

    def add_documents(self, first_slot: int, documents: Sequence[Sequence[int]]) -> None:
        lengths = np.fromiter(map(len, documents), np.intp)
        terms = np.fromiter(chain.from_iterable(documents), np.uint64)
        document_indexes = np.repeat(np.arange(len(documents), dtype=np.uint64), lengths)
        pairs, counts = np.unique(terms << np.uint64(32) | document_indexes, return_counts=True)
        document_index = pairs.astype(np.uint32)
        entries = np.empty(len(pairs), _POSTING_DTYPE)
        entries["slot"] = document_index + first_slot
        entries["count"] = np.minimum(counts, 65535)
        entries["length"] = np.minimum(lengths[document_index], 65535)
        self._recent_segment = self._recent_segment.merge_with(
            PostingsSegment((pairs >> np.uint64(32)).astype(np.uint32), entries)
        )
        if len(self._recent_segment.terms) > max(_MERGE_THRESHOLD, len(self._main_segment.terms) // 20):
            self.merge_segments()

    def merge_segments(self) -> PostingsSegment:
        self._main_segment, self._recent_segment = (
            self._main_segment.merge_with(self._recent_segment),
            _EMPTY_SEGMENT,
        )
        return self._main_segment

    def compute_idf(self, terms: NDArray[np.uint32], document_count: int) -> NDArray[np.float32]:
        document_frequency = sum(
            segment.terms.searchsorted(terms, "right") - segment.terms.searchsorted(terms)
            for segment in (self._main_segment, self._recent_segment)
        )
        return np.log((document_count + 1) / (document_frequency + 0.5), dtype=np.float32)

    def match_terms(
        self, terms: NDArray[np.uint32], weights: NDArray[np.float32], mean_length: float
    ) -> TermMatches:
        spans = [
            (
                segment.entries,
                segment.terms.searchsorted(terms).tolist(),
                segment.terms.searchsorted(terms, "right").tolist(),
            )
            for segment in (self._main_segment, self._recent_segment)
        ]
        # Concatenate as uint64, since structured arrays are several times slower.
        parts = [
            segment.view("u8")[starts[i] : ends[i]]
            for i in range(len(terms))
            for segment, starts, ends in spans
        ]
        postings = np.concatenate([*parts, np.empty(0, "u8")]).view(_POSTING_DTYPE)
        term = np.repeat(np.arange(len(parts)) // len(spans), [len(part) for part in parts])
        term_frequency = postings["count"].astype(np.float32)
        length_norm = postings["length"] * np.float32(K1 * B / mean_length) + np.float32(K1 * (1 - B))
        score = weights[term] * term_frequency * np.float32(K1 + 1) / (term_frequency + length_norm)
        return TermMatches(term, postings["slot"].astype(np.intp), score)
