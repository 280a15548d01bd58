"""Manual changes to facts, lore entries and profile lines."""

import re
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

from memoryd.core import limits
from memoryd.core.audience import Viewpoint, covers_audience, encode_audience
from memoryd.core.errors import ForbiddenError, InvalidInputError, TooLargeError
from memoryd.core.input_checks import validate_label
from memoryd.core.redaction import has_secret
from memoryd.core.text import collapse_whitespace, normalize_text, sanitize_text
from memoryd.core.types import (
    CONSTRAINT_CATEGORIES,
    FactCategory,
    Frame,
    LinkRelation,
    MemoKind,
    MemoOrigin,
    MemoStatus,
    RetirementReason,
)
from memoryd.learn.protocol import UNNAMED_USER
from memoryd.store.database import Database, SpaceTransaction
from memoryd.store.erasure import tombstones
from memoryd.store.memo_data import MemoData
from memoryd.store.memos import audiences, cues, doubts, memos, sharing, views, visibility, withdrawals
from memoryd.store.memos.status import get_chronological_key
from memoryd.store.system import spaces
from memoryd.store.tables import Memo

_MAX_CHARS_BY_KIND: dict[str, int] = {
    MemoKind.FACT: limits.FACT_CHARS,
    MemoKind.PROFILE: 2 * limits.FACT_CHARS,
    MemoKind.LORE: limits.LORE_CHARS,
}
_NUMBER = re.compile(r"\d+")
_DATE_KEYS = ("day", "precision", "time", "recurrence")


def _validate_text(text: str, kind: str) -> str:
    if (
        len(text) > 2 * _MAX_CHARS_BY_KIND[kind]
        or len(text := _clean_text(text, kind)) > _MAX_CHARS_BY_KIND[kind]
    ):
        raise TooLargeError(
            f"The text is over the limit of {_MAX_CHARS_BY_KIND[kind]:,} characters. Split it up."
        )
    if not text:
        raise InvalidInputError("The text is empty.")
    if kind != MemoKind.LORE and has_secret(text):
        raise InvalidInputError(
            "The text looks like it holds a password or key, which memoryd never remembers."
        )
    return text


def _clean_text(text: str, kind: str) -> str:
    return sanitize_text(text).strip() if kind == MemoKind.LORE else collapse_whitespace(sanitize_text(text))


def _get_editable_memo(tx: SpaceTransaction, memo_id: int) -> Memo:
    memo = views.get_memo(tx.session, tx.space, memo_id)
    if memo.kind not in _MAX_CHARS_BY_KIND:
        raise InvalidInputError("Only facts, lore entries and profile lines can be changed by hand.")
    return memo


def _add_fact_version(tx: SpaceTransaction, fact: Memo, text: str, data: MemoData) -> Memo:
    """Supersede `fact` with a user-written fact that has `text`, `data` and the same sources and expiry."""
    members = withdrawals.list_with_duplicates(tx.session, fact)
    said_at = max(tx.now, *(max(m.said_at, m.data.get("restored_at", 0)) + 0.001 for m in members))
    new_fact = Memo(
        space=tx.space, kind=MemoKind.FACT, text=text, subject=fact.subject, said_at=said_at, data=data
    )
    new_fact.frame, new_fact.origin, new_fact.private = fact.frame, MemoOrigin.USER, fact.private
    new_fact.audience, new_fact.expires_at = fact.audience, fact.expires_at
    new_fact.pinned, fact.pinned = fact.pinned, False
    label = fact.data.get("wordings") or secrets.token_hex(4)
    for version in (*members, new_fact):
        version.data = version.data | {"wordings": label}
    new_fact.data.pop("restored_at", None)
    new_fact.data.pop("unmerged_at", None)
    memos.add_memo(replace(tx, space=fact.space), new_fact)  # the space that has its sources
    source_turns = views.list_source_turns(tx.session, fact)
    # A duplicate may come from a message with fewer witnesses, which must not narrow the new version.
    is_covered = all(covers_audience(turn.witnesses, fact.audience) for turn in source_turns)
    if fact.data.get("has_user_audience") or not is_covered:
        new_fact.data = new_fact.data | {"has_user_audience": True}
    memos.add_citations(tx, ((new_fact.id, turn.id) for turn in source_turns))
    memos.add_link(tx, new_fact.id, fact.id, LinkRelation.CONFLICTS)
    memos.update_statuses(tx, [new_fact.id])
    return new_fact


def _clear_outdated_dates(tx: SpaceTransaction, fact: Memo, new_fact: Memo) -> None:
    """If the edit changed a number, and so perhaps a date, do not apply the dates of `fact` to `new_fact`."""
    if _NUMBER.findall(fact.text) != _NUMBER.findall(new_fact.text):
        new_fact.data = cast(MemoData, {k: v for k, v in new_fact.data.items() if k not in _DATE_KEYS})
        if new_fact.expires_at is not None:
            new_fact.expires_at = max(new_fact.expires_at, tx.now + limits.TEMPORARY_FACT_SECONDS)


def _restore_fact(tx: SpaceTransaction, fact: Memo) -> None:
    """Make `fact` current without deleting a link, so that its history remains."""
    history, previous_status = views.list_memo_history(tx.session, fact), fact.status
    restored_at = max(tx.now, *(memo.said_at for memo in history))
    if fact.ended == RetirementReason.DISMISSED:
        for version in withdrawals.list_dismissed_versions(tx.session, fact):
            memos.restore_memo(tx, version)
    memos.restore_memo(tx, fact)
    memos.update_statuses(tx, [fact.id])
    if fact.status == MemoStatus.MERGED:
        fact.data = fact.data | {"unmerged_at": restored_at}
    if fact.status != MemoStatus.CURRENT or previous_status == MemoStatus.EXPIRED:
        fact.data = fact.data | {"restored_at": restored_at}
        memos.update_statuses(tx, [fact.id])
    for memo in history:
        memo.reviewed = True


class MemoEditor:
    def __init__(self, db: Database) -> None:
        self._db = db

    def add_fact(
        self,
        space: str,
        text: str,
        *,
        subject: str | None = None,
        frame: Frame = "real",
        pinned: bool = False,
        origin: MemoOrigin = MemoOrigin.USER,
        category: FactCategory | None = None,
        private: bool = False,
    ) -> Memo:
        """Add a fact, or return the existing one with the same `subject`, `text` and `frame`."""
        text = _validate_text(text, MemoKind.FACT)
        validate_label("subject", subject)
        if category in CONSTRAINT_CATEGORIES and origin != MemoOrigin.USER:
            raise ForbiddenError(f"A fact with the category {category!r} requires the origin 'user'.")
        with self._db.write(space) as tx:
            if origin != MemoOrigin.USER and tombstones.find_forgotten_indexes(
                tx.session, space, [tombstones.TombstoneKey(text)]
            ):
                raise ForbiddenError("The user has had this text forgotten.")
            subject = subject or spaces.get_sole_user_name(tx.session, space) or UNNAMED_USER
            duplicate = views.find_fact_by_text(tx.session, space, normalize_text(subject), text)
            if duplicate and private and duplicate.space != space:
                duplicate = None
            if duplicate and duplicate.frame == frame and origin in (duplicate.origin, MemoOrigin.AGENT):
                duplicate.pinned |= pinned and origin == MemoOrigin.USER
                if category and origin == MemoOrigin.USER:
                    duplicate.data = duplicate.data | {"category": category, "inherits_category": False}
                duplicate.revision = tx.revision
                if private:
                    sharing.set_private(tx, duplicate, True)
                return duplicate
            fact = Memo(
                space=space, kind=MemoKind.FACT, text=text, subject=subject, frame=frame, said_at=tx.now
            )
            fact.origin, fact.pinned = origin, pinned and origin == MemoOrigin.USER
            fact.data, fact.private = {"category": category} if category else {}, private
            return memos.add_memo(tx, fact)

    def add_profile_line(self, space: str, text: str) -> Memo:
        text = _validate_text(text, MemoKind.PROFILE)
        with self._db.write(space) as tx:
            return memos.add_memo(
                tx,
                Memo(space=space, kind=MemoKind.PROFILE, text=text, origin=MemoOrigin.USER, said_at=tx.now),
            )

    def edit_memo(self, space: str, memo_id: int, text: str) -> Memo:
        """Set a memo's `text` and mark it as user-written.

        A fact's previous version remains in its history.
        """
        with self._db.write(space) as tx:
            memo = _get_editable_memo(tx, memo_id)
            if (text := _validate_text(text, memo.kind)) == memo.text:
                return memo
            if memo.status != MemoStatus.CURRENT:
                raise InvalidInputError("That is no longer current. Revive it before editing it.")
            if memo.kind != MemoKind.FACT:
                memo.origin, memo.run_id, memo.users_word = MemoOrigin.USER, None, True
                memo.said_at = tx.now if memo.kind == MemoKind.PROFILE else memo.said_at
                memos.update_memo_text(tx, memo, text)
                return memo
            data = memo.data | {"inherits_category": False, "inherits_cues": False}
            data["cues"] = cues.filter_cues_for_edit(memo.data.get("cues", []), memo.text, text)
            new_fact = _add_fact_version(tx, memo, text, data)
            _clear_outdated_dates(tx, memo, new_fact)
            return new_fact

    def set_category(self, space: str, memo_id: int, category: FactCategory | None) -> Memo:
        """Set or clear the `category` of a fact. Like an edit, this creates a user-written version."""
        with self._db.write(space) as tx:
            fact = views.get_memo(tx.session, space, memo_id)
            if fact.kind != MemoKind.FACT or fact.status != MemoStatus.CURRENT:
                raise InvalidInputError(
                    f"Memo {memo_id} is not a current fact, so it has no category to set."
                )
            if category == fact.data.get("category"):
                return fact
            data = fact.data | {"category": category, "inherits_category": False, "inherits_cues": False}
            return _add_fact_version(tx, fact, fact.text, data)

    def set_audience(self, space: str, memo_id: int, names: Sequence[str] | None) -> Memo:
        """Set the characters who know a fact; None means everyone.

        Its source messages are limited to `names` too, since a prompt could otherwise quote them.
        """
        audience = encode_audience(names)
        with self._db.write(space) as tx:
            fact = views.get_memo(tx.session, space, memo_id)
            if fact.kind != MemoKind.FACT:
                raise InvalidInputError(f"Memo {memo_id} is not a fact, so its audience cannot be set.")
            if audience != fact.audience:
                source_turns = views.list_source_turns(tx.session, fact)
                audiences.set_user_audience(tx, withdrawals.list_all_versions(tx.session, fact), audience)
                audiences.narrow_turns(tx, source_turns, audience)
            return fact

    def set_pinned(self, space: str, memo_id: int, pinned: bool = True) -> Memo:
        """Pin or unpin a memo. A pinned memo is never superseded, expired or rewritten."""
        with self._db.write(space) as tx:
            memo = _get_editable_memo(tx, memo_id)
            memo.pinned, memo.revision = pinned, tx.revision
            if pinned and memo.kind != MemoKind.FACT:
                memo.origin, memo.run_id = MemoOrigin.USER, None
            memos.update_statuses(tx, [memo.id])
            return memo

    def set_private(self, space: str, memo_id: int, private: bool = True) -> Memo:
        """Restrict a fact, with its duplicates and history, to its own space, or share it again."""
        with self._db.write(space) as tx:
            fact = views.get_memo(tx.session, space, memo_id)
            if fact.kind != MemoKind.FACT:
                raise InvalidInputError(f"Memo {memo_id} is not a fact, so `private` cannot be set.")
            if fact.space != space:
                raise InvalidInputError(
                    f"Fact {memo_id} is stored in the space {fact.space!r}. Make it private there."
                )
            sharing.set_private(tx, fact, private)
            return fact

    def withdraw_memo(
        self, space: str, memo_id: int, origin: MemoOrigin = MemoOrigin.USER, with_replaced: bool = False
    ) -> list[Memo]:
        """Withdraw a memo, and return the facts that it had replaced and that are current again.

        `with_replaced` withdraws those too. All remain in the history and are not extracted again.
        """
        with self._db.write(space) as tx:
            members = withdrawals.list_all_versions(tx.session, _get_editable_memo(tx, memo_id))
            if with_replaced:
                members += withdrawals.list_replaced_facts(tx.session, (m.id for m in members))
            if origin != MemoOrigin.USER and any(
                m.is_user_controlled or "restored_at" in m.data for m in members
            ):
                raise ForbiddenError("Only the user can withdraw what they wrote, pinned or restored.")
            revived_facts = withdrawals.find_revived_facts(tx.session, {m.id for m in members})
            if origin != MemoOrigin.USER:
                if len(Viewpoint(space).filter_records(members)) < len(members):
                    raise ForbiddenError(
                        "Only the user can withdraw a fact that has an audience in another space."
                    )
                revived_facts = Viewpoint(space).filter_records(revived_facts)
            actor = "hand" if origin == MemoOrigin.USER else "a model's tool call"
            withdrawals.dismiss_memos(tx, members, f"withdrawn by {actor}")
            return [fact for fact in revived_facts if visibility.is_visible(tx.session, space, fact)]

    def settle_conflict(self, space: str, keep_id: int, other_id: int, keep_both: bool = False) -> Memo:
        """Settle the doubtful link between two facts, and return the fact `keep_id`.

        Unless `keep_both`, the fact `other_id` is superseded if it is the earlier one, or else withdrawn.
        Repeating a call changes nothing.
        """
        with self._db.write(space) as tx:
            fact, other = (views.get_memo(tx.session, space, memo_id) for memo_id in (keep_id, other_id))
            graph = doubts.DoubtGraph(tx.session, [keep_id])
            if {keep_id, other_id} not in ({a.id, b.id} for a, b in graph.list_open_pairs()):
                are_current = [memo.status == MemoStatus.CURRENT for memo in (fact, other)]
                if graph.is_settled(keep_id, other_id) and are_current == [True, keep_both]:
                    return fact
                raise InvalidInputError(f"The facts {keep_id} and {other_id} have no open conflict.")
            if other.pinned and not keep_both:
                raise InvalidInputError(f"The fact {other_id} is pinned. Unpin it first, or keep both.")
            memos.add_link(tx, keep_id, other_id, LinkRelation.SETTLED)
            fact.revision = other.revision = tx.revision
            if keep_both:
                memos.delete_links(tx, graph.list_direct_links(keep_id, other_id))
                return fact
            if get_chronological_key(other) < get_chronological_key(fact):
                memos.add_link(tx, keep_id, other_id, LinkRelation.CONFLICTS)
                memos.update_statuses(tx, [keep_id])
            if other.status == MemoStatus.CURRENT:
                withdrawals.dismiss_memos(tx, withdrawals.list_all_versions(tx.session, other))
            return fact

    def restore_memo(self, space: str, memo_id: int) -> Memo:
        """Make a retired memo current again. The memo that replaced it also stays current."""
        with self._db.write(space) as tx:
            memo = _get_editable_memo(tx, memo_id)
            if memo.ended == RetirementReason.WITHDRAWN:
                # Its source messages no longer support it, so it becomes a user-written memo.
                memo.origin, memo.users_word, memo.run_id = MemoOrigin.USER, True, None
            if memo.kind == MemoKind.FACT:
                _restore_fact(tx, memo)
                return memo
            if memo.kind == MemoKind.PROFILE and memo.ended:
                memo.said_at = tx.now
            memos.restore_memo(tx, memo)
            memos.update_statuses(tx, [memo.id])
            if memo.kind == MemoKind.LORE:
                memos.compose_lore_entry(tx, memo.subject_key)  # its messages may have changed meanwhile
            memo.reviewed = True
            return memo
