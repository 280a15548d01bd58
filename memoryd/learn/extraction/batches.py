"""Construction of extraction batches from pending turns, context messages and stored facts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, tzinfo
from itertools import takewhile
from typing import Any, cast

from memoryd.core.audience import NO_CHARACTER, Audience, covers_audience, decode_audience, includes_character
from memoryd.core.blobs import replace_blobs
from memoryd.core.redaction import redact_secrets
from memoryd.core.text import estimate_tokens, normalize_text, truncate_middle, truncate_text
from memoryd.core.types import UNDATED_BEFORE, ExtractionState, Frame, MemoStatus, Role, TurnState
from memoryd.learn.budget.tokens import take_within_budget
from memoryd.learn.builtin.frames import add_story_scores
from memoryd.learn.protocol import UNNAMED_USER, ExtractionBatch, ExtractionMessage, StoredFact
from memoryd.recall.engine import Recall
from memoryd.store.database import Database
from memoryd.store.memos import memos, views
from memoryd.store.messages import turns
from memoryd.store.system import spaces
from memoryd.store.tables import Memo, Space, Turn

MAX_BATCH_TURNS = 200
_CONTEXT_TURNS, _EARLIER_TURNS = 2, 24
_CONTEXT_SECONDS = 6 * 3600
_MAX_LORE_TITLES = 12
# Longer messages (pasted text, long assistant replies) are truncated for extraction, but stay searchable in
# full.
_MAX_MESSAGE_CHARS = 60_000
_MAX_ASSISTANT_CHARS = 4000  # its start and end, where a proposal is introduced and summarized


def get_speaker_name(turn: Turn) -> str:
    return turn.name or (UNNAMED_USER if turn.role == Role.USER else turn.role.capitalize())


def to_stored_fact(memo: Memo, zone: tzinfo) -> StoredFact:
    timestamp = datetime.fromtimestamp(memo.said_at, zone) if memo.said_at >= UNDATED_BEFORE else None
    duration = memo.data.get("span", "lasting")
    return StoredFact(
        memo.id,
        redact_secrets(memo.text),
        memo.subject,
        cast(Frame, memo.frame),
        duration,
        timestamp,
        memo.pinned,
        is_constraint=memo.data.get("category") == "constraint",
    )


def get_max_extraction_chars(text: str, role: str, name: str | None, frame: str) -> int:
    """Return how many characters of the message `text` extraction reads in a space with `frame`."""
    is_plain_assistant = role == Role.ASSISTANT and not name and frame != "story"
    is_narration = "*" in text[:200].replace("**", "")
    return _MAX_ASSISTANT_CHARS if is_plain_assistant and not is_narration else _MAX_MESSAGE_CHARS


def _get_extraction_text(turn: Turn, space: Space) -> str:
    text = replace_blobs(turn.text)
    max_chars = get_max_extraction_chars(text, turn.role, turn.name, space.frame)
    if max_chars < _MAX_MESSAGE_CHARS and len(text) > max_chars:
        # Redact first, since truncation could separate a secret from the label that identifies it.
        return truncate_middle(redact_secrets(text[:_MAX_MESSAGE_CHARS]), max_chars)
    return truncate_text(text, max_chars)


def estimate_turn_tokens(turn: Turn, space: Space) -> int:
    """Estimate the prompt tokens of `turn`, including its number and speaker."""
    return estimate_tokens(f"100 {get_speaker_name(turn)}: {_get_extraction_text(turn, space)}")


def take_batch_turns(pending_turns: Sequence[Turn], space: Space, token_budget: int) -> list[Turn]:
    """Return the longest prefix of `pending_turns` that fits `token_budget`, but at least one turn.

    A batch has one audience, so that no text derived from it can carry one turn to another's witnesses.
    """
    return take_within_budget(
        takewhile(lambda turn: turn.witnesses == pending_turns[0].witnesses, pending_turns),
        lambda turn: estimate_turn_tokens(turn, space),
        token_budget,
        min_count=1,
    )


@dataclass(frozen=True)
class PreparedBatch:
    """A batch with the database state that it was built from, which must be unchanged at commit."""

    space: Space
    turns: Sequence[Turn]
    context: Sequence[Turn]  # every preceding turn that was loaded
    batch: ExtractionBatch


def prepare_batch(
    db: Database, recall: Recall, zone: tzinfo, space: Space, pending_turns: Sequence[Turn]
) -> PreparedBatch:
    first_turn = pending_turns[0]
    with db.read() as session:
        preceding_turns = turns.list_chat_turns(
            session, space.name, first_turn.chat, _EARLIER_TURNS, before=first_turn
        )
        audience = first_turn.witnesses
        shared_turns = [t for t in preceding_turns if covers_audience(t.witnesses, audience)]
        context = [
            t
            for t in shared_turns[-_CONTEXT_TURNS:]
            if first_turn.said_at - t.said_at < _CONTEXT_SECONDS and t.work != ExtractionState.FAILED
        ]
        roles = spaces.get_recent_speakers(session, space.name, first_turn.chat)
        speakers = frozenset(roles) | {get_speaker_name(t) for t in pending_turns}
        # Facts that this extraction replaces must not be passed to the extractor as stored facts.
        replaced_ids = {
            m.id
            for m in memos.find_citing_memos(session, (t.id for t in pending_turns if not t.owes))
            if m.is_regenerable
        }
        # Instead it gets the facts that they had retired, which become current unless they are linked again.
        substitute_ids = views.map_predecessor_ids(session, replaced_ids)
        titles = views.get_lore_titles(session, space.name)
    text = normalize_text(" ".join(_get_extraction_text(turn, space) for turn in pending_turns))
    mentioned_titles = [title for key, title in titles.items() if key in text][:_MAX_LORE_TITLES]

    def to_extraction_message(turn: Turn) -> ExtractionMessage:
        return ExtractionMessage(
            turn.id,
            turn.role,
            get_speaker_name(turn),
            redact_secrets(_get_extraction_text(turn, space)),
            turn.get_local_time(zone),
            turn.story_score if turn.id not in pending_ids else None,
        )

    pending_ids = {turn.id for turn in pending_turns}
    chat = add_story_scores([*map(to_extraction_message, (*preceding_turns, *pending_turns))])
    messages_by_id = {message.id: message for message in chat}

    def find_related_facts(texts: Sequence[str], limit: int) -> list[list[tuple[StoredFact, float]]]:
        return find_similar_facts(
            db, recall, zone, space.name, texts, limit, substitute_ids, audience=audience
        )

    characters = decode_audience(audience)
    if characters is None:
        characters = sorted(name for name, role in roles.items() if role == Role.ASSISTANT)
    last_limit = preceding_turns[-1].narrowed_audience if preceding_turns else None
    frame: Any = space.frame
    earlier_messages = [messages_by_id[t.id] for t in shared_turns if t.state == TurnState.LIVE]
    batch = ExtractionBatch(
        [messages_by_id[turn.id] for turn in pending_turns],
        [messages_by_id[turn.id] for turn in context],
        frame,
        speakers,
        mentioned_titles,
        find_related_facts,
        earlier_messages,
        characters=characters,
        absent=[name for name in characters if not includes_character(last_limit, name)],
    )
    return PreparedBatch(space, pending_turns, preceding_turns, batch)


def find_similar_facts(
    db: Database,
    recall: Recall,
    zone: tzinfo,
    space: str,
    texts: Sequence[str],
    limit: int,
    substitute_ids: Mapping[int, Sequence[int]] | None = None,
    fact_ids: Sequence[int] = (),
    audience: Audience = NO_CHARACTER,
) -> list[list[tuple[StoredFact, float]]]:
    """Return, for each of `texts`, the `limit` nearest current facts with their cosines, best first.

    A match that is a key of `substitute_ids` is replaced by the facts that it maps to, in any status.
    `fact_ids` are the stored facts that `texts` came from, if any. All of `audience` must know a match.
    """
    match_lists = recall.find_similar_facts(space, texts, limit, fact_ids) if texts else []
    substitute_ids = substitute_ids or {}
    match_lists = [
        [
            (fact_id, cosine)
            for match_id, cosine in row
            for fact_id in substitute_ids.get(match_id, [match_id])
        ]
        for row in match_lists
    ]
    with db.read() as session:
        memos_by_id = memos.load_memos(session, {fact_id for row in match_lists for fact_id, _ in row})
    facts = {
        fact_id: to_stored_fact(memo, zone)
        for fact_id, memo in memos_by_id.items()
        if (memo.status == MemoStatus.CURRENT or memo.successor_id in substitute_ids)
        and covers_audience(memo.audience, audience)
    }
    return [[(facts[fact_id], cosine) for fact_id, cosine in row if fact_id in facts] for row in match_lists]
