"""Import of existing facts, which need no LLM."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from itertools import batched

from memoryd.core import limits
from memoryd.core.redaction import redact_secrets
from memoryd.core.text import normalize_text, truncate_text
from memoryd.core.types import DEFAULT_SPACE, MemoKind
from memoryd.learn.protocol import UNNAMED_USER
from memoryd.sources.chat import ImportedFact
from memoryd.sources.diff import TIME_STEP_SECONDS
from memoryd.store.database import Database, SpaceTransaction
from memoryd.store.erasure import tombstones
from memoryd.store.memos import memos
from memoryd.store.messages import source_chats
from memoryd.store.system import spaces
from memoryd.store.tables import Memo


def import_facts(db: Database, facts: Iterable[ImportedFact]) -> Counter[str]:
    """Store the `facts` that are neither duplicates nor forgotten. Return the number added per space."""
    added_counts = Counter[str]()
    for chunk in batched(facts, 1000):
        facts_by_space = defaultdict(list)
        for fact in chunk:
            facts_by_space[fact.space or DEFAULT_SPACE].append(fact)
        for space_name, space_facts in facts_by_space.items():
            with db.write(space_name) as tx:
                added_counts[space_name] += _insert_facts(tx, space_facts)
    return added_counts


def _insert_facts(tx: SpaceTransaction, facts: list[ImportedFact]) -> int:
    existing_facts = {
        (subject, normalize_text(text))
        for subject, text in source_chats.list_fact_texts(tx.session, tx.space)
    }
    texts = [truncate_text(redact_secrets(fact.text), limits.FACT_CHARS) for fact in facts]
    forgotten_indexes = tombstones.find_forgotten_indexes(
        tx.session, tx.space, [tombstones.TombstoneKey(text) for text in texts]
    )
    undated_start_time = source_chats.reserve_undated_range(tx.session, TIME_STEP_SECONDS * len(facts))
    user_name = spaces.get_sole_user_name(tx.session, tx.space) or UNNAMED_USER
    new_memos = []
    for index, (fact, text) in enumerate(zip(facts, texts, strict=True)):
        subject = fact.subject or user_name
        # The user's name may have been learned since an earlier import.
        subjects = {normalize_text(subject), normalize_text(fact.subject or UNNAMED_USER)}
        if (
            text
            and index not in forgotten_indexes
            and not any((candidate, normalize_text(text)) in existing_facts for candidate in subjects)
        ):
            existing_facts.add((normalize_text(subject), normalize_text(text)))
            memo = Memo(
                space=tx.space,
                kind=MemoKind.FACT,
                text=text,
                subject=subject,
                frame=fact.frame,
                origin=fact.origin,
                said_at=fact.said_at.timestamp()
                if fact.said_at
                else undated_start_time + TIME_STEP_SECONDS * index,
            )
            new_memos.append((memo, ()))
    return len(memos.add_memos(tx, new_memos))
