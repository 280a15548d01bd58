"""Turns the hits of a chat turn into the lines of its turn block."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from memoryd.context.excerpts import Excerpter, add_referent, depends_on_previous
from memoryd.core.audience import Viewpoint
from memoryd.core.types import MemoKind
from memoryd.recall.index.terms import Lexicon
from memoryd.recall.search.hits import Hit
from memoryd.recall.search.situations import SITUATION_NAMES
from memoryd.recall.search.turn_search import TurnHit, TurnHits
from memoryd.store.database import Database
from memoryd.store.search import queries as store

# The best few messages are quoted at greater length than the others.
_DETAILED_COUNT, _DETAILED_CHARS, _BRIEF_CHARS = 2, 400, 120
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d")


@dataclass(frozen=True, slots=True)
class RecalledLine:
    turn_hit: TurnHit
    text: str  # a memo's text, or a message's excerpt
    # Only if both a fact and its source are lines. Without the subject and the dates that an extractor adds.
    topic_terms: frozenset[int]
    cue: str | None  # the cue or situation that matched

    @property
    def is_listed(self) -> bool:
        """Whether it is part of a listing, which has no cap by kind and keeps repeated texts."""
        return self.turn_hit.cause in ("period", "list")


@dataclass(frozen=True)
class RecalledLines:
    lines: Sequence[RecalledLine] = ()  # by value per token, highest first

    @property
    def hits(self) -> list[Hit]:
        return [line.turn_hit.hit for line in self.lines]


def can_read_hit(viewpoint: Viewpoint, hit: Hit) -> bool:
    return viewpoint.can_read(hit.audience, hit.owner_space)


def build_lines(db: Database, lexicon: Lexicon, turn_hits: TurnHits, viewpoint: Viewpoint) -> RecalledLines:
    """Excerpt each message among `turn_hits`, and look up the cue of each fact that was found by one.

    Every search result passes through here, so this is where hits that `viewpoint` cannot read are removed.
    """
    turn_hits = replace(
        turn_hits, hits=[each for each in turn_hits.hits if can_read_hit(viewpoint, each.hit)]
    )
    excerpter = Excerpter(lexicon, turn_hits.query_terms, turn_hits.speaker_terms)
    message_hits = [turn_hit for turn_hit in turn_hits.hits if turn_hit.hit.kind == "message"]
    sentences = {turn_hit.hit.id: excerpter.parse_sentences(turn_hit.hit.text) for turn_hit in message_hits}
    previous_ids = {
        turn_hit.hit.id: turn_hit.previous_id
        for turn_hit in message_hits
        if turn_hit.previous_id and depends_on_previous(sentences[turn_hit.hit.id])
    }
    previous_texts = {
        turn_id: text
        for turn_id, text, *_, space, audience in store.fetch_live_turns(db, list(previous_ids.values()))
        if viewpoint.can_read(audience, space)
    }
    detailed_ids = {turn_hit.hit.id for turn_hit in message_hits[:_DETAILED_COUNT]}
    fact_hits = (turn_hit.hit for turn_hit in turn_hits.hits if turn_hit.hit.kind == MemoKind.FACT)
    shared_turn_ids = {turn_id for hit in fact_hits for turn_id in hit.turn_ids if turn_id in sentences}
    lines = []
    for turn_hit in turn_hits.hits:
        hit, text = turn_hit.hit, turn_hit.hit.text
        if hit.kind == "message":
            max_chars = _DETAILED_CHARS if hit.id in detailed_ids else _BRIEF_CHARS
            text = excerpter.make_excerpt(sentences[hit.id], max_chars)
        topic_terms = frozenset[int]()
        if not shared_turn_ids.isdisjoint(hit.turn_ids):
            topic_terms = excerpter.get_topic_terms(_ISO_DATE.sub("", text))
            topic_terms -= excerpter.get_topic_terms(hit.subject)
        if hit.kind == "message" and (previous_text := previous_texts.get(previous_ids.get(hit.id))):
            text = add_referent(text, previous_text)
        lines.append(RecalledLine(turn_hit, text, topic_terms, _get_cue(turn_hit)))
    return RecalledLines(lines)


def _get_cue(turn_hit: TurnHit) -> str | None:
    cues = SITUATION_NAMES if turn_hit.cause == "situation" else turn_hit.hit.cues
    return cues[turn_hit.key] if turn_hit.key is not None and turn_hit.key < len(cues) else None
