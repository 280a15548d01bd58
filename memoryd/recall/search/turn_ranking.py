"""The two fitted models behind a turn block: how much each memory matters, and whether the turn needs any.

`python -m bench.injection --fit` fits both and checks them with each conversation left out.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from memoryd.core.types import Role
from memoryd.recall.search.query import ParsedQuery
from memoryd.recall.search.rank import WEIGHTS
from memoryd.recall.search.situations import SituationMatch

# Not fitted: the labelled turns rarely name a date or a relative, and their evidence is messages.
UNFITTED_SIGNALS = {
    "date": WEIGHTS["date"],
    "near_date": WEIGHTS["near_date"],
    "relative": 2.0,
    "written_fact": 4.0,
}
# In log-odds of being needed by the turn.
TURN_WEIGHTS = UNFITTED_SIGNALS | {
    "words": 0.3,
    "words_nearby": 1.4,
    "words_in_sitting": 1.3,
    "meaning": -4.0,
    "meaning_nearby": 12.0,
    "meaning_in_sitting": 8.8,
    "one_word_only": -13.9,
    "cosine": 11.1,
    "typical": 3.7,
    "situation": 4.1,
    "typical_in_situation": -16.1,
    "session_in_situation": -14.0,
    "tells_when": 0.9,
    "opens_sitting": 1.3,
    "statement_terms": 0.8,
    "about_self": 1.3,
    "expected_speaker": 4.6,
}
# In log-odds that a turn has anything to do with the memory.
NEED_WEIGHTS = {
    "bias": -0.2,
    "best_cosine": 2.0,
    "top_cosines": 8.6,
    "best_coverage": 4.7,
    "situation": 5.1,
    "general": -18.3,
    "first_person": 3.5,
    "personal": 0.5,
    "symbols": -14.4,
    "word_count": -5.8,
}
# The turn block gets none of its budget at the first log-odds, and all of it from the second.
_NEED_RAMP = (0.6, 2.2)
_TOP_COUNT = 5
_SYMBOL = re.compile(r"[{}\[\]=_<>#|\\\t]|\w\(")


@dataclass(frozen=True)
class MatchStrength:
    """The cosines and keyword coverages of a turn's best candidates."""

    cosines: list[float]
    coverages: list[float]


def get_need_features(
    text: str, question: ParsedQuery, situation: SituationMatch, strength: MatchStrength
) -> dict[str, float]:
    """Return a value for each key of NEED_WEIGHTS, for the turn `text`."""
    top_cosines = sorted(strength.cosines, reverse=True)[:_TOP_COUNT] or [0]
    return {
        "bias": 1,
        "best_cosine": top_cosines[0],
        "top_cosines": sum(top_cosines) / len(top_cosines),
        "best_coverage": min(1, max(strength.coverages, default=0)),
        "situation": situation.cosine,
        "general": situation.general_cosine,
        "first_person": question.is_first_person or question.role == Role.ASSISTANT,
        "personal": question.is_personal,
        "symbols": min(1, 10 * len(_SYMBOL.findall(text)) / len(text)),
        "word_count": np.log1p(len(question.query_words)) / 4,
    }


def get_budget_share(features: Mapping[str, float], weights: Mapping[str, float] = NEED_WEIGHTS) -> float:
    """Return the share of the turn block's budget, from 0 to 1, that a turn with `features` may use."""
    log_odds = sum(weights[name] * value for name, value in features.items())
    return float(np.interp(log_odds, _NEED_RAMP, (0, 1)))
