"""A linear classifier for English sentences, fitted to examples.toml and constraint_examples.toml."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from memoryd.core.cache import LRUCache
from memoryd.core.text import hash_text
from memoryd.core.types import CONSTRAINT_CATEGORIES
from memoryd.learn.builtin.language import load_toml_resource, split_words
from memoryd.llm.embedders import Embedder

KINDS = ("lasting", "passing", "event", "story", "chatter")
_MIXED_TOPICS = ("diet", "medicine", "other")
_RIDGE_PENALTY = 0.5
_EMBEDDING_WEIGHT = 1.3  # relative to the word features
_TOPIC_THRESHOLD = 0.35
_CATEGORY_THRESHOLD = 0.2
_MAX_CACHE_ENTRIES = 20_000  # about 5 MB
# Bias against "passing" and "story": a permanent fact misclassified as either expires or is hidden.
_KIND_BIASES = (0, -0.05, 0, -0.1)

Matrix = NDArray[np.float32]


@dataclass(frozen=True, slots=True)
class Classification:
    kind: str  # the likeliest of KINDS other than chatter
    chatter_score: float  # about 0 for a fact, about 1 for small talk
    story_score: float
    constraint_score: float
    instruction_score: float
    topic: str | None  # a single-valued attribute
    category: str | None  # the likeliest topic at a lower threshold; may be multi-valued
    vector: Matrix | None


@cache
def _load_examples(file_name: str) -> list[tuple[str, str, str]]:
    """Return (text, kind, topic) for each example in `file_name`."""
    return [
        (text, kind, topic)
        for kind, topics in load_toml_resource(file_name).items()
        for topic, texts in topics.items()
        for text in re.split(r"[|\n]", texts)
    ]


def _extract_terms(text: str) -> set[str]:
    """Return the words, bigrams and verb suffixes of `text`.

    They encode person and tense, which embeddings represent poorly.
    """
    tokens = [word.replace("'", "") for word in split_words(text)]
    suffixes = {f"-{word[-2:]}" for word in tokens[:3] if word.endswith(("ed", "ing"))}
    return {*tokens, *map(" ".join, pairwise(["", *tokens])), *suffixes}


def _fit_ridge(features: Matrix, targets: Matrix) -> tuple[Matrix, Matrix]:
    """Return the weights and the intercept that predict `targets` from `features`."""
    intercept = targets.mean(axis=0)
    gram = features @ features.T + _RIDGE_PENALTY * np.eye(len(features), dtype=np.float32)
    return features.T @ np.linalg.solve(gram, targets - intercept).astype(np.float32), intercept


class SentenceClassifier:
    """Ridge regression on a sentence's terms and, with an embedder, its embedding."""

    def __init__(self, embedder: Embedder | None) -> None:
        self.embedder = embedder
        self._cache: LRUCache[str, Classification] = LRUCache(_MAX_CACHE_ENTRIES)
        texts, kinds, topics = zip(*_load_examples("examples.toml"), strict=True)
        constraint_texts, categories, _ = zip(*_load_examples("constraint_examples.toml"), strict=True)
        texts += constraint_texts
        self._columns = {term: i for i, term in enumerate(sorted(set().union(*map(_extract_terms, texts))))}
        self._topics = sorted(set(topics) - {"all", "other"})
        self._multi_valued_topics = {
            topic for kind, topic in zip(kinds, topics, strict=True) if kind == "several"
        }
        targets = np.array(
            [
                [kind.replace("several", "lasting") == k for k in KINDS] + [topic == t for t in self._topics]
                for kind, topic in zip(kinds, topics, strict=True)
            ],
            np.float32,
        )
        features, _ = self._build_features(texts)
        self._weights, self._prior = _fit_ridge(features[: len(kinds)], targets)
        # Some topics of examples.toml include constraints, so they cannot be negative examples.
        labels = np.array([*kinds, *categories])
        is_labeled = np.array([topic not in _MIXED_TOPICS for topic in topics] + [True] * len(categories))
        self._constraint_weights, self._constraint_prior = _fit_ridge(
            features[is_labeled], (labels[is_labeled, None] == CONSTRAINT_CATEGORIES).astype(np.float32)
        )

    def _build_features(self, texts: Sequence[str]) -> tuple[Matrix, Matrix | None]:
        counts = np.zeros((len(texts), len(self._columns)), np.float32)
        for row, terms in zip(counts, map(_extract_terms, texts), strict=True):
            row[[self._columns[term] for term in terms if term in self._columns]] = max(len(terms), 1) ** -0.5
        if self.embedder is None:
            return counts, None
        vectors = self.embedder.embed(texts)
        return np.hstack([counts, vectors * _EMBEDDING_WEIGHT]), vectors

    def classify_texts(self, texts: Sequence[str]) -> list[Classification]:
        if not texts:
            return []
        features, vectors = self._build_features(texts)
        constraint_scores = (features @ self._constraint_weights + self._constraint_prior).tolist()
        classifications = []
        for index, scores in enumerate(features @ self._weights + self._prior):
            *kinds, story, chatter = scores[: len(KINDS)].tolist()
            topics = scores[len(KINDS) :]
            topic, topic_score = self._topics[topics.argmax()], topics.max() * (chatter < 0.5)
            classifications.append(
                Classification(
                    kind=KINDS[int(np.argmax(np.array([*kinds, story]) + _KIND_BIASES))],
                    chatter_score=chatter,
                    story_score=story,
                    constraint_score=constraint_scores[index][0],
                    instruction_score=constraint_scores[index][1],
                    topic=topic
                    if topic_score >= _TOPIC_THRESHOLD and topic not in self._multi_valued_topics
                    else None,
                    category=topic if topic_score >= _CATEGORY_THRESHOLD else None,
                    vector=None if vectors is None else vectors[index],
                )
            )
        return classifications

    def classify_cached(self, texts: Sequence[str]) -> list[Classification]:
        """Classify `texts` through a cache, so that repeated consolidations embed each once.

        The results have no vector.
        """
        classifications = {text: cached for text in texts if (cached := self._cache.get(hash_text(text)))}
        uncached_texts = [text for text in texts if text not in classifications]
        for text, classification in zip(uncached_texts, self.classify_texts(uncached_texts), strict=True):
            classifications[text] = replace(classification, vector=None)
            self._cache.put(hash_text(text), classifications[text])
        return [classifications[text] for text in texts]


# Fitting embeds every example, so it is done once for the embedder in use and once for none.
get_classifier: Callable[..., SentenceClassifier] = lru_cache(2)(SentenceClassifier)
