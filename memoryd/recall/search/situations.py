"""Cues that need no LLM: maps a turn to its situation, and that to the statements that matter in it.

"Where should we eat?" and "I'm vegan" are far apart for an embedder. situations.toml joins the two.
"""

import tomllib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from memoryd.llm.embedders import Embedder
from memoryd.recall.index.vectors import FloatArray, normalize_rows

_EXAMPLES = tomllib.loads(Path(__file__).with_name("situations.toml").read_text("utf-8"))
SITUATION_NAMES: list[str] = list(_EXAMPLES["situations"])

_SOFTMAX_TEMPERATURE = 0.04
# A situation has no weight below the first cosine, and full weight from the second.
_WEIGHT_RAMP = (0.15, 0.4)


@dataclass(frozen=True)
class SituationMatch:
    index: int  # of the closest situation in SITUATION_NAMES
    cosine: float  # with that situation's example turns
    general_cosine: float  # with the closest kind of general request
    weight: float  # from 0 to 1
    probe: FloatArray  # the unit vector of the statements that matter in the closest situations


class SituationMatcher:
    def __init__(self, embedder: Embedder) -> None:
        def embed_examples(example_lists: list[str]) -> FloatArray:
            return embedder.embed(
                [examples.replace("|", ". ").replace("?.", "?") for examples in example_lists]
            )

        situations = _EXAMPLES["situations"].values()
        self._turns = embed_examples([situation["turns"] for situation in situations])
        self._statements = embed_examples([situation["statements"] for situation in situations])
        self._general_requests = embed_examples(list(_EXAMPLES["general"].values()))

    def match_turn(self, turn_vector: FloatArray) -> SituationMatch:
        """Return the situation of the turn whose unit vector is `turn_vector`."""
        cosines: FloatArray = self._turns @ turn_vector
        best_cosine = float(cosines.max())
        shares: FloatArray = np.exp((cosines - best_cosine) / _SOFTMAX_TEMPERATURE)
        return SituationMatch(
            index=int(cosines.argmax()),
            cosine=best_cosine,
            general_cosine=float((self._general_requests @ turn_vector).max()),
            weight=float(np.interp(best_cosine, _WEIGHT_RAMP, (0, 1))),
            probe=normalize_rows(shares[None] @ self._statements)[0],
        )


# Embedding the examples takes about a second, so the matcher of the embedder in use is cached.
get_situation_matcher: Callable[..., SituationMatcher] = lru_cache(1)(SituationMatcher)
