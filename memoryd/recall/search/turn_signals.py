"""The ranking signals that only a chat turn uses: statements, the expected speaker and relatives."""

import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from memoryd.core.types import Role
from memoryd.recall.index.space_index import FACT, MESSAGE_KIND, ROLES, ItemFlag, SpaceIndex
from memoryd.recall.index.statements import get_statement_parser
from memoryd.recall.index.vectors import FloatArray
from memoryd.recall.search.query import ParsedQuery
from memoryd.recall.search.situations import SituationMatch

TURN_BOOSTS = ("statement", "statement_terms", "about_self", "expected_speaker", "relative", "written_fact")

_MAX_STATEMENT_TERMS = 20


@dataclass(frozen=True)
class TurnScope:
    """What a search for a chat turn knows beyond its query."""

    situation: SituationMatch | None
    excluded_turn_ids: Collection[int]  # the turn itself and the replies to it, if they are stored
    is_story: bool


def find_relative_terms(index: SpaceIndex, parsed_query: ParsedQuery) -> set[int]:
    """Return the names and synonyms of the relatives and pets that `parsed_query` mentions by either."""

    def list_relatives() -> set[tuple[int, int]]:
        items = index.items[np.flatnonzero(index.items["relative"])]
        items = items[items["until"] == np.inf]
        return set(zip(items["relation"].tolist(), items["relative"].tolist(), strict=True))

    synonym_terms = get_statement_parser(index.lexicon).synonym_terms
    return {
        term
        for relation, name in index.get_cached("relatives", list_relatives)
        if relation in parsed_query.relation_terms or name in parsed_query.terms
        for term in (name, *synonym_terms[relation])
    }


def set_turn_boosts(
    out: FloatArray,
    items: NDArray[Any],
    is_named_speaker: FloatArray,
    mentions_relative: NDArray[np.bool_],
    parsed_query: ParsedQuery,
    scope: TurnScope,
) -> None:
    """Fill `out` with a row for each of TURN_BOOSTS."""
    statement, statement_terms, about_self, expected_speaker, relative, written_fact = out
    is_memo = items["kind"] != MESSAGE_KIND
    term_counts: FloatArray = items["statement_terms"].clip(max=_MAX_STATEMENT_TERMS).astype(np.float32)
    statement[:] = is_memo | (term_counts > 0)
    statement_terms[:] = np.log1p(term_counts) / math.log1p(_MAX_STATEMENT_TERMS)
    about_self[:] = is_memo | (items["cues"] & ItemFlag.ABOUT_SELF.value > 0)
    # The user's own words matter most, unless the turn is part of a story or asks for another speaker's.
    expected_speaker[:] = (is_memo & (items["kind"] != FACT)) | (items["role"] == ROLES.index(Role.USER))
    if scope.is_story:
        expected_speaker[:] = 1
    elif parsed_query.speaker_terms or parsed_query.role == Role.ASSISTANT:
        expected_speaker[is_named_speaker > 0] = 1
    relative[:] = mentions_relative
    written_fact[:] = items["cues"] & ItemFlag.WRITTEN_FACT.value > 0
