"""The `forget` operation: preview an erasure, apply it, and purge every file that contained the text."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice

import structlog

from memoryd.core.errors import InvalidInputError, NotFoundError, UnavailableError
from memoryd.core.paths import HomePaths
from memoryd.core.text import hash_text, truncate_text
from memoryd.core.types import MemoOrigin
from memoryd.recall.engine import Recall
from memoryd.services.archive import backups
from memoryd.services.forgetting.matching import TextMatcher
from memoryd.services.forgetting.plan import ErasureItem, ErasurePlan, ErasureTarget
from memoryd.services.forgetting.planner import REASON_SPEAKER_MATCH, ErasurePlanner
from memoryd.services.forgetting.remaining import describe_remaining_matches
from memoryd.store.database import Database, Session, SpaceTransaction
from memoryd.store.erasure import erase, moves, texts
from memoryd.store.erasure.erase import ErasureSet
from memoryd.store.erasure.texts import MessageText
from memoryd.store.memos import memos, visibility, withdrawals
from memoryd.store.messages import ingestion, messages
from memoryd.store.system import spaces
from memoryd.store.tables import Memo
from memoryd.store.transfer import files

__all__ = ["ErasureItem", "ErasurePlan", "ErasureService", "ErasureTarget"]

log = structlog.get_logger()

SpaceAccessCheck = Callable[[str], bool]

_MAX_PREVIEW_ITEMS, _MAX_PREVIEW_CHARS = 200, 300
_EXTERNAL_COPY_WARNINGS = (
    "The frontend's own copy of the chat, and any file that it was imported from.",
    "Exports, and backups kept outside the home directory.",
    "Whatever an LLM or embedding provider kept of requests.",
)
_POSTGRES_WARNINGS = (
    "PostgreSQL's old row versions, write-ahead log and backups, until it recycles them.",
    "Backups in other daemons' home directories. Forget again with --yes in each.",
)


def _build_message_item(space: str, turn: MessageText, reason: str) -> ErasureItem:
    text = truncate_text(turn.text or turn.hidden_content, _MAX_PREVIEW_CHARS)
    return ErasureItem(
        space=space, kind="message", id=turn.external_id or str(turn.id), text=text, why=reason
    )


def _build_memo_item(memo: Memo, reason: str) -> ErasureItem:
    text = truncate_text(memo.text or memo.subject, _MAX_PREVIEW_CHARS)
    return ErasureItem(space=memo.space, kind=memo.kind, id=str(memo.id), text=text, why=reason)


def _build_replaced_items(session: Session, space: str, facts: Iterable[Memo]) -> list[ErasureItem]:
    visible_facts = (fact for fact in facts if visibility.is_visible(session, space, fact))
    return [_build_memo_item(fact, "replaced by a fact that is erased") for fact in visible_facts]


def _build_plan(session: Session, planners: list[ErasurePlanner]) -> ErasurePlan:
    plan, counts, fingerprint_parts = ErasurePlan(), Counter[str](), list[object]()
    for planner in planners:
        space, selection = planner.space, planner.selection
        memos_to_erase = (
            list(texts.stream_memos(session, space, "id", "space", "kind", "subject", "text", "origin"))
            if selection.everything
            else erase.find_dependent_memos(session, space, selection)
        )
        memos_to_erase.sort(key=lambda memo: (memo.id not in selection.memos, memo.id))
        counts.update(memo.kind for memo in memos_to_erase)
        if selection.withdrawn_memo_ids:
            plan.withdrawn += _build_replaced_items(
                session, space, memos.load_memos(session, selection.withdrawn_memo_ids).values()
            )
        elif not selection.everything:
            revived_facts = withdrawals.find_revived_facts(session, {memo.id for memo in memos_to_erase})
            plan.revived += _build_replaced_items(session, space, revived_facts)
        fingerprint_parts += [
            (memo.id, memo.text) for memo in memos_to_erase if memo.origin == MemoOrigin.USER
        ]
        items = [
            _build_memo_item(memo, selection.memos.get(memo.id, "built on it"))
            for memo in memos_to_erase[: _MAX_PREVIEW_ITEMS // 2]
        ]
        for fact_id in sorted(selection.cues.keys() - {memo.id for memo in memos_to_erase}):
            counts["cue"] += len(selection.cues[fact_id])
            items += [
                ErasureItem(
                    space=space, kind="cue", id=str(fact_id), text=cue, why="only this cue of the fact"
                )
                for cue in selection.cues[fact_id]
            ]
        reasons = selection.trimmed_turns | selection.turns
        for turn in texts.stream_message_texts(session, reasons):
            if not (turn.text or turn.hidden_content or reasons[turn.id] == REASON_SPEAKER_MATCH):
                continue
            counts["message"] += 1
            fingerprint_parts.append((turn.id, turn.digest))
            if len(items) < _MAX_PREVIEW_ITEMS:
                items.append(_build_message_item(space, turn, reasons[turn.id]))
        for name in sorted(selection.chat_names):
            counts["chat name"] += 1
            fingerprint_parts.append(name)
            items.append(ErasureItem(space=space, kind="chat name", id="", text=name, why="matches"))
        plan.items += items[: _MAX_PREVIEW_ITEMS - len(plan.items)]
        if selection.everything and spaces.get_space(session, space).prompt:
            counts["stored prompt"] += 1
        citing_memos = (
            memos.find_citing_memos(session, selection.turns) if selection.preserved_memo_ids else ()
        )
        preserved_ids = selection.preserved_memo_ids.intersection(memo.id for memo in citing_memos)
        similar_reasons = dict.fromkeys(planner.similar_memos, "similar") | dict.fromkeys(
            preserved_ids, "from the same message"
        )
        similar_memos = memos.load_memos(
            session, similar_reasons.keys() - {memo.id for memo in memos_to_erase}
        )
        similar_turns = texts.stream_message_texts(
            session, (i for i in dict.fromkeys(planner.similar_turns) if i not in reasons)
        )
        plan.similar += [
            _build_memo_item(memo, similar_reasons[memo.id])
            for memo in islice(similar_memos.values(), _MAX_PREVIEW_ITEMS)
        ]
        plan.similar += [_build_message_item(space, turn, "similar") for turn in similar_turns]
    plan.counts, plan.fingerprint = dict(counts), hash_text(repr(fingerprint_parts))
    return plan


class ErasureService:
    def __init__(self, db: Database, home: HomePaths, recall: Recall) -> None:
        self._db, self._home, self._recall = db, home, recall

    def plan_erasure(
        self, space: str, target: ErasureTarget, can_access_space: SpaceAccessCheck = lambda _: True
    ) -> ErasurePlan:
        """Return what `erase_target` would erase in `space` and its branches that pass `can_access_space`."""
        return self._prepare_plan(space, target, can_access_space)[0]

    def erase_target(
        self,
        space: str,
        target: ErasureTarget,
        can_access_space: SpaceAccessCheck = lambda _: True,
        expected_fingerprint: str | None = None,
    ) -> ErasurePlan:
        """Erase `target` from `space`, its branches and the backups, and return the executed plan.

        If `expected_fingerprint` is given and differs from that of the current plan, raise an error and erase
        nothing.
        """
        plan, selections = self._prepare_plan(space, target, can_access_space)
        if expected_fingerprint not in (None, plan.fingerprint):
            raise InvalidInputError(
                "What matches has changed since it was shown. Nothing was erased; look again."
            )
        _apply_erasures(self._db, selections, in_batches=bool(target.everything or target.whole_chat))

        def erase_from_backup(backup: Database) -> bool:
            with backup.read() as session:
                backup_selections = self._select_in_backup(session, space, target, can_access_space)
            return _apply_erasures(backup, backup_selections)

        plan.out_of_reach += self._purge_files(selections, erase_from_backup, vacuum=True)
        plan.erased = True
        for item in plan.items:
            item.text = ""
        log.info("forgotten", counts=plan.counts)
        return plan

    def erase_turns(self, space: str, turn_ids: Iterable[int]) -> None:
        """Erase `turn_ids` for a source with `on_delete = "forget"`.

        No user reviews this, so a turn whose text also occurs in another turn is only retracted.
        """
        with self._db.write(space) as tx:
            deleted_turns = {
                turn.id: turn for turn in texts.stream_message_texts(tx.session, turn_ids) if turn.text
            }
            duplicates = erase.find_turns_by_digest(
                tx.session, space, (turn.digest for turn in deleted_turns.values())
            )
            surviving_digests = {turn.digest for turn in duplicates if turn.id not in deleted_turns}
            messages.retract_messages(
                tx, [turn.id for turn in deleted_turns.values() if turn.digest in surviving_digests]
            )
            if not (
                turns_to_erase := {
                    turn.id: "deleted"
                    for turn in deleted_turns.values()
                    if turn.digest not in surviving_digests
                }
            ):
                return
            erase.erase_selection(tx, ErasureSet(turns=turns_to_erase))
        # Skip VACUUM, because this may run for every message.
        self._purge_files([space], lambda _: False, vacuum=False)

    def _prepare_plan(
        self, space: str, target: ErasureTarget, can_access_space: SpaceAccessCheck
    ) -> tuple[ErasurePlan, dict[str, ErasureSet]]:
        target.validate_fields()
        ingestion.ingest_all_changes(self._db)
        with self._db.read() as session:
            planners = self._run_planners(session, space, target, can_access_space)
            matcher = self._build_matcher(target)
            remaining_matches = list(
                describe_remaining_matches(session, planners, matcher, self._recall.lexicon, can_access_space)
            )
            visible_spaces = {planner.space for planner in planners}
            planners = self._add_former_spaces(session, planners, target, can_access_space)
            for planner in planners if target.with_replaced and not target.everything else ():
                erased_memos = erase.find_dependent_memos(session, planner.space, planner.selection)
                replaced_facts = withdrawals.list_replaced_facts(session, (memo.id for memo in erased_memos))
                planner.selection.withdrawn_memo_ids = {fact.id for fact in replaced_facts}
            # Derived memos are erased in any space, but shown only where `can_access_space` allows.
            visible_spaces.update(filter(can_access_space, (planner.space for planner in planners)))
            plan = _build_plan(session, [planner for planner in planners if planner.space in visible_spaces])
            plan.remaining_matches = remaining_matches
            plan.out_of_reach = [*remaining_matches, *_EXTERNAL_COPY_WARNINGS]
        if not self._db.path:
            plan.out_of_reach += _POSTGRES_WARNINGS
            if (old_sqlite_path := self._home.database_path).exists():
                plan.out_of_reach.append(
                    f"{old_sqlite_path.name} in the home directory, which is no longer in use. Delete it."
                )
        return plan, {planner.space: planner.selection for planner in planners}

    def _run_planners(
        self, session: Session, space: str, target: ErasureTarget, can_access_space: SpaceAccessCheck
    ) -> list[ErasurePlanner]:
        parents = {stored_space.name: stored_space.parent for stored_space in spaces.list_spaces(session)}
        if space not in parents:
            raise NotFoundError(f"There is no space {space!r}.")
        planners: dict[str, ErasurePlanner] = {}

        def get_planner(name: str) -> ErasurePlanner:
            return planners.setdefault(name, ErasurePlanner(session, name, self._recall.lexicon))

        def select_in_branches(parent: ErasurePlanner, branch_target: ErasureTarget) -> None:
            for name in parents:
                if parents[name] == parent.space and name != space and can_access_space(name):
                    get_planner(name).select_branch_copies(parent, branch_target)
                    select_in_branches(planners[name], branch_target)

        get_planner(space).select_target(target)
        select_in_branches(planners[space], target)
        # In the other spaces of the identity, the text selects only shared memos, not messages or stories.
        reasons = {i: reason for each in planners.values() for i, reason in each.selection.memos.items()}
        shared_reasons: dict[str, dict[int, str]] = defaultdict(dict)
        for memo in memos.load_memos(session, reasons).values():
            shared_reasons[memo.space][memo.id] = reasons[memo.id]
        shared_target = ErasureTarget(keep_replies=target.keep_replies)
        for name, memo_reasons in sorted(shared_reasons.items()):
            if memo_reasons.keys() - (planner := get_planner(name)).selection.memos.keys():
                planner.select_shared_memos(memo_reasons, shared_target if can_access_space(name) else None)
                select_in_branches(planner, shared_target)
        return list(planners.values())

    def _build_matcher(self, target: ErasureTarget) -> TextMatcher | None:
        return TextMatcher(target.text, self._recall.lexicon) if target.text else None

    def _add_former_spaces(
        self,
        session: Session,
        planners: list[ErasurePlanner],
        target: ErasureTarget,
        can_access_space: SpaceAccessCheck,
    ) -> list[ErasurePlanner]:
        """Return `planners`, plus one per space where a moved chat left memos derived from the selection."""
        by_space = {planner.space: planner for planner in planners}
        matcher = self._build_matcher(target)
        for planner in planners:
            derived_memos = moves.find_citing_memos_in_other_spaces(
                session, planner.space, planner.selection.turns
            )
            orphans = [
                m for m in moves.find_orphaned_memos(session, planner.space) if can_access_space(m.space)
            ]
            if orphans:
                erased_memos = erase.find_dependent_memos(session, planner.space, planner.selection)
                erased_texts = {memo.text for memo in erased_memos}
                derived_memos += [
                    m for m in orphans if m.text in erased_texts or (matcher and matcher.is_match(m.text))
                ]
            for memo in derived_memos:
                former_planner = by_space.setdefault(
                    memo.space, ErasurePlanner(session, memo.space, self._recall.lexicon)
                )
                former_planner.selection.derived_memo_ids.add(memo.id)
        return list(by_space.values())

    def _select_in_backup(
        self, backup: Session, space: str, target: ErasureTarget, can_access_space: SpaceAccessCheck
    ) -> dict[str, ErasureSet]:
        """Search `backup` itself for `target`, because it may contain text that was since edited or deleted.

        A `target` given by id selects nothing, because the backup's ids may refer to other rows.
        """
        selections: dict[str, ErasureSet] = {}
        if target.ids or target.messages:
            return selections
        with suppress(NotFoundError):
            planners = self._add_former_spaces(
                backup, self._run_planners(backup, space, target, can_access_space), target, can_access_space
            )
            selections = {planner.space: planner.selection for planner in planners}
        if matcher := self._build_matcher(target):
            with self._db.read() as session:
                moved_turn_ids = moves.find_moved_turns(session, space, backup)
            for former_space, turn_ids in moved_turn_ids.items():
                matching_ids = (
                    turn.id
                    for turn in texts.stream_message_texts(backup, turn_ids)
                    if matcher.is_match(turn.text)
                )
                selections.setdefault(former_space, ErasureSet()).turns |= dict.fromkeys(
                    matching_ids, "matches"
                )
        return selections

    def _purge_files(
        self, space_names: Iterable[str], erase_from_backup: Callable[[Database], bool], vacuum: bool
    ) -> list[str]:
        """Purge erased text from indexes, backups and the database file.

        Return a warning for each failure.
        """
        with self._db.read() as session:
            member_names = {m for name in space_names for m in visibility.list_member_names(session, name)}
        for name in member_names:
            self._recall.drop_index(name)
        warnings = backups.scrub_backups(self._home, self._db, erase_from_backup)
        try:
            if self._db.path and not files.purge_deleted_data(self._db, vacuum):
                warnings.append(
                    "The database's log, which another program reads. Close it and forget again with --yes."
                )
        except UnavailableError as error:
            warnings.append(
                f"Unused parts of the database file. Forget again with --yes once this is fixed: {error}"
            )
        if warnings:
            log.warning("forgotten_text_left", places=len(warnings))
        return warnings


def _apply_erasures(db: Database, selections: dict[str, ErasureSet], in_batches: bool = False) -> bool:
    """Erase `selections`; return True if any was non-empty.

    Use `in_batches` only if the same request would find the remainder after a crash. Branches are then erased
    first.
    """
    nonempty_selections = {space: selection for space, selection in selections.items() if selection}
    if in_batches:
        for space in reversed(nonempty_selections):
            erase.erase_in_batches(db, space, nonempty_selections[space])
    elif nonempty_selections:
        with db.transaction() as session:
            for space in sorted(nonempty_selections):
                erase.erase_selection(SpaceTransaction.begin(session, space), nonempty_selections[space])
    return bool(nonempty_selections)
