"""Expansion of an erasure target to its duplicates, source messages, copies and dependent replies."""

from collections.abc import Iterable, Iterator, Mapping, Set

from memoryd.core.errors import InvalidInputError, NotFoundError
from memoryd.core.text import normalize_text
from memoryd.core.types import LinkRelation, MemoKind, MemoOrigin, RetirementReason, Role, TurnState
from memoryd.learn.builtin.statements import get_quoted_question
from memoryd.recall.index.terms import Lexicon
from memoryd.services.forgetting.matching import QuoteMatcher, TextMatcher
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.services.forgetting.prefilter import Prefilter
from memoryd.services.forgetting.preservation import UnrelatedFactFinder
from memoryd.store.database import Session
from memoryd.store.erasure import chat_names, erase, message_metadata, moves, texts
from memoryd.store.erasure.erase import ErasureSet
from memoryd.store.erasure.texts import MessageText
from memoryd.store.memos import memos, views
from memoryd.store.memos.status import is_merge_overruled
from memoryd.store.tables import Link, Memo

_REASON_REQUESTED, _REASON_MATCH, _REASON_COPY, _REASON_QUOTE = "asked for", "matches", "a copy", "quotes it"
_REASON_HIDDEN_CONTENT = "only its reasoning or injected memory"
REASON_SPEAKER_MATCH = "its speaker name matches"
_NON_FACT_KINDS = set(MemoKind) - {MemoKind.FACT}
_MAX_SIMILAR_ITEMS = 10
_MAX_TURNS_FOR_QUOTE_SCAN = 2000  # larger erasures skip the scan for quotations and dependent replies


def _iter_strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _iter_strings(part)


def _get_searchable_text(kind: str, subject: str, text: str, data: dict[str, object]) -> str:
    # Their subject is a chat name, which is renamed instead.
    if kind not in (MemoKind.SUMMARY, MemoKind.RECAP):
        text = f"{subject}\n{text}"
    # Cues are matched separately: a match in one does not erase the fact and its source messages.
    list_values = [
        value
        for key, value in data.items()
        if (isinstance(value, list | dict) and key != "cues") or kind == MemoKind.LOREBOOK
    ]
    return "\n".join([text, *_iter_strings(list_values)]) if list_values else text


class ErasurePlanner:
    """Computes the `ErasureSet` of one space. Read-only."""

    def __init__(self, session: Session, space: str, lexicon: Lexicon) -> None:
        self._session, self.space, self._lexicon = session, space, lexicon
        self.selection = ErasureSet()
        self.similar_turns: list[int] = []
        self.similar_memos: list[int] = []
        self.has_retained_chat_names = False  # a chat name matches but cannot be erased
        self.moved_source_spaces = set[str]()  # other spaces that have a source of a selected memo

    def stream_selected_turns(self) -> Iterator[MessageText]:
        return texts.stream_message_texts(self._session, list(self.selection.turns))

    def _select_turns(self, turn_ids: Iterable[int], reason: str) -> None:
        for turn_id in turn_ids:
            self.selection.turns.setdefault(turn_id, reason)

    def select_target(self, target: ErasureTarget) -> None:
        """Add `target` and everything that repeats it to `selection`."""
        if target.everything or target.whole_chat:
            self.selection.everything = target.everything
            self._select_turns(
                erase.list_turn_ids(self._session, self.space, target.whole_chat), _REASON_REQUESTED
            )
            # A chat whose name is already erased may be forgotten again, to purge the files.
            if not (target.everything or self.selection.turns or self._has_untitled_chat()):
                raise NotFoundError(f"The space {self.space!r} has no chat {target.chat!r}.")
            if target.whole_chat:
                self._select_copies(self.stream_selected_turns())
            return
        for external_id in target.messages:
            self._select_turns([self._resolve_message_id(external_id, target.chat)], _REASON_REQUESTED)
        for memo_id in target.ids:
            self._select_memo(views.get_memo(self._session, self.space, memo_id), _REASON_REQUESTED)
        self._expand_selection(target, requested_turn_ids=set(self.selection.turns))

    def has_match(self, matcher: TextMatcher) -> bool:
        """Return True if `matcher` matches a message or memo.

        Replaces `selection` with the direct matches.
        """
        self.selection = ErasureSet()
        self._select_matches(matcher)
        return bool(self.selection)

    def _has_untitled_chat(self) -> bool:
        return any(map(chat_names.is_untitled, chat_names.list_chat_names(self._session, self.space)))

    def select_branch_copies(self, parent: ErasurePlanner, target: ErasureTarget) -> None:
        """Select this branch's copies of the items that `parent` selected."""
        self._select_copies(parent.stream_selected_turns())
        parent_memos = erase.find_dependent_memos(self._session, parent.space, parent.selection)
        selected_keys = {(m.kind, m.text) for m in parent_memos if m.id in parent.selection.memos}
        preserved_texts = {
            memo.text
            for memo in memos.load_memos(self._session, parent.selection.preserved_memo_ids).values()
        }
        branch_memos = (
            list(texts.stream_memos(self._session, self.space, "id", "kind", "text"))
            if selected_keys or preserved_texts
            else []
        )
        self.selection.preserved_memo_ids |= {
            memo_id for memo_id, _, text in branch_memos if text in preserved_texts
        }
        for memo in self._load_memos(
            [memo_id for memo_id, kind, text in branch_memos if (kind, text) in selected_keys]
        ):
            self._select_memo(memo, _REASON_COPY)
        if not (target.everything or target.whole_chat):
            self._expand_selection(target, requested_turn_ids=set(self.selection.turns))

    def select_shared_memos(self, reasons: Mapping[int, str], target: ErasureTarget | None) -> None:
        """Select this space's memos in `reasons`, which another space of its identity has selected.

        With `target`, also select their source messages and what repeats those.
        """
        self.selection.memos |= reasons
        if target:
            self._expand_selection(target, requested_turn_ids=set(self.selection.turns))

    def _resolve_message_id(self, external_id: str, chat: str | None) -> int:
        matches = erase.find_turns_by_external_id(self._session, self.space, external_id, chat)
        if not matches:
            raise NotFoundError(f"The space {self.space!r} has no message with the id {external_id!r}.")
        matches = [turn for turn in matches if turn.state != TurnState.ERASED] or matches[:1]
        if len({(turn.digest, turn.said_at) for turn in matches}) > 1:
            raise InvalidInputError(
                f"Several chats have a message with the id {external_id!r}. Name the chat too."
            )
        return matches[0].id

    def _select_memo(self, memo: Memo, reason: str) -> None:
        """Select `memo` and the memos from which it would be recreated."""
        self.selection.memos.setdefault(memo.id, reason)
        if memo.kind == MemoKind.LORE:
            for note in memos.list_by_subject(
                self._session, self.space, MemoKind.LORE_NOTE, memo.subject_key
            ):
                if memos.get_cited_turn_ids(self._session, [memo.id]):
                    self.selection.memos.setdefault(note.id, "part of the entry")
        elif memo.kind == MemoKind.PROFILE:
            for link in memos.list_links(self._session, [memo.id], LinkRelation.CITED):
                self.selection.memos.setdefault(link.memo_id, "the profile line rests on it")

    def _expand_selection(self, target: ErasureTarget, requested_turn_ids: set[int]) -> None:
        """Add search matches, sources, copies and dependent replies to the selection.

        The user named `requested_turn_ids` directly, so none of their facts is preserved.
        """
        matcher = TextMatcher(target.text, self._lexicon) if target.text is not None else None
        # Collect notes before the search, so that a note that only matches the text does not select its
        # sources.
        notes = [m for m in self._load_selected_memos() if m.kind == MemoKind.LORE_NOTE]
        if matcher:
            self._select_matches(matcher)
        self._select_other_versions()
        facts = [memo for memo in self._load_selected_memos() if memo.kind == MemoKind.FACT]
        source_turn_ids = self._find_source_turn_ids([*facts, *notes])
        self._select_turns(source_turn_ids, "a source of it")
        self._select_copies(self.stream_selected_turns())
        dependent_replies = (
            self._select_quotes_and_replies(target)
            if len(self.selection.turns) <= _MAX_TURNS_FOR_QUOTE_SCAN
            else set()
        )
        finder = UnrelatedFactFinder(self._session, self._lexicon, self.selection, facts, matcher)
        for fact_id, cues in finder.find_facts((source_turn_ids | dependent_replies) - requested_turn_ids):
            self.selection.preserved_memo_ids.add(fact_id)
            self._select_cues(fact_id, cues)
        if matcher:
            self._select_chat_names(matcher)
        # A matching summary gets no tombstone, so that it is rebuilt from its remaining messages.
        summary_ids = [
            m.id for m in self._load_selected_memos() if m.kind == MemoKind.SUMMARY and m.id not in target.ids
        ]
        for memo_id, source_ids in memos.get_cited_turn_ids(self._session, summary_ids).items():
            if self.selection.turns.keys() & source_ids:
                del self.selection.memos[memo_id]

    def _load_memos(self, ids: list[int]) -> list[Memo]:
        memos_by_id = memos.load_memos(self._session, ids)
        existing_memos = (memos_by_id[memo_id] for memo_id in ids if memo_id in memos_by_id)
        return [
            memo
            for memo in existing_memos
            if memo.space == self.space and memo.ended != RetirementReason.ERASED
        ]

    def _load_selected_memos(self) -> list[Memo]:
        return self._load_memos(list(self.selection.memos))

    def _select_matches(self, matcher: TextMatcher) -> None:
        for turn, text, hidden_content in texts.stream_turns(self._session, self.space):
            if not (matcher.may_match(text) or (hidden_content and matcher.may_match(hidden_content))):
                continue
            if matcher.is_match(text or hidden_content):
                self._select_turns([turn.id], _REASON_MATCH)
            elif hidden_content and matcher.is_match(hidden_content):
                self.selection.trimmed_turns[turn.id] = _REASON_HIDDEN_CONTENT
            elif len(self.similar_turns) < _MAX_SIMILAR_ITEMS and matcher.is_similar(text):
                self.similar_turns.append(turn.id)
        self._select_turns(
            message_metadata.find_turns_by_speaker(self._session, self.space, matcher.is_match),
            REASON_SPEAKER_MATCH,
        )
        self._select_turns(
            message_metadata.find_unreadable_turns(self._session, self.space, matcher.is_match), _REASON_MATCH
        )
        memo_rows = texts.stream_memos(
            self._session, self.space, "id", "kind", "subject", "text", "data", include_shared=True
        )
        for memo_id, kind, subject, text, data in memo_rows:
            self._select_cues(
                memo_id, (c for c in data.get("cues", ()) if matcher.may_match(c) and matcher.is_match(c))
            )
            if not matcher.may_match(searchable_text := _get_searchable_text(kind, subject, text, data)):
                continue
            if matcher.is_match(searchable_text):
                self.selection.memos.setdefault(memo_id, _REASON_MATCH)
            elif len(self.similar_memos) < _MAX_SIMILAR_ITEMS and matcher.is_similar(searchable_text):
                self.similar_memos.append(memo_id)

    def _select_cues(self, fact_id: int, cues: Iterable[str]) -> None:
        if selected_cues := list(dict.fromkeys([*self.selection.cues.get(fact_id, ()), *cues])):
            self.selection.cues[fact_id] = selected_cues

    def _select_chat_names(self, matcher: TextMatcher) -> None:
        names = {
            name for name in chat_names.list_chat_names(self._session, self.space) if matcher.is_match(name)
        }
        self.selection.chat_names = chat_names.find_erasable_names(
            self._session, self.space, names, self.selection.turns
        )
        self.has_retained_chat_names = names != self.selection.chat_names

    def _select_other_versions(self) -> None:
        """Select the duplicates of selected facts, and their versions before and after manual edits."""
        selected_memos = self.selection.memos
        connected_memos, links = memos.load_connected_memos(self._session, list(selected_memos))
        source_ids = memos.get_cited_turn_ids(self._session, connected_memos)

        def is_edit(link: Link) -> bool:
            new_memo = connected_memos[link.memo_id]
            is_manual = new_memo.origin == MemoOrigin.USER and not new_memo.said_in and link.run_id is None
            return is_manual and set(source_ids[link.other_id]) <= set(source_ids[new_memo.id])

        version_links = [
            link
            for link in links
            if (link.relation == LinkRelation.SAME and not is_merge_overruled(link, connected_memos))
            or is_edit(link)
        ]
        while boundary_links := [
            link
            for link in version_links
            if (link.memo_id in selected_memos) != (link.other_id in selected_memos)
        ]:
            for link in boundary_links:
                for memo_id in (link.memo_id, link.other_id):
                    selected_memos.setdefault(memo_id, "another wording of it")

    def _find_source_turn_ids(self, target_memos: list[Memo]) -> set[int]:
        source_ids = memos.get_cited_turn_ids(self._session, (memo.id for memo in target_memos))
        cited_ids = {turn_id for turn_ids in source_ids.values() for turn_id in turn_ids}
        # A moved turn belongs to its new space, which has its own memos, indexes and tombstones.
        moved_spaces = moves.find_turns_outside(self._session, self.space, cited_ids)
        self.moved_source_spaces.update(moved_spaces.values())
        turns_by_id = {t.id: t for t in texts.stream_message_texts(self._session, cited_ids)}
        # Skip a message edited after the memo was created: it no longer contains the withdrawn statement.
        return {
            turn_id
            for memo in target_memos
            for turn_id in source_ids[memo.id]
            if turn_id not in moved_spaces
            if memo.ended != RetirementReason.WITHDRAWN or turns_by_id[turn_id].arrived_at <= memo.created_at
        }

    def _select_copies(self, originals: Iterable[MessageText]) -> None:
        """Select turns with the text and time of one of `originals`, or with the same text if it is long."""
        originals = list(originals)
        message_keys = {(turn.digest, round(turn.said_at, 3)) for turn in originals}
        digests = (turn.digest for turn in originals)
        for turn in erase.find_turns_by_digest(self._session, self.space, digests):
            has_same_time = (turn.digest, round(turn.said_at, 3)) in message_keys
            if has_same_time or QuoteMatcher.is_distinctive(turn.text):
                self._select_turns([turn.id], _REASON_COPY)

    def _select_quotes_and_replies(self, target: ErasureTarget) -> set[int]:
        """Select items that quote the selection, and dependent replies.

        A dependent reply repeats a term found only in a forgotten message. Return the ids of those replies.
        """
        selected_turns = list(self.stream_selected_turns())
        facts = (memo.text for memo in self._load_selected_memos() if memo.kind == MemoKind.FACT)
        quotes = QuoteMatcher([*(turn.text for turn in selected_turns), *facts])
        user_terms_by_turn = {
            t.id: set(self._lexicon.extract_terms(t.text)) for t in selected_turns if t.role == Role.USER
        }
        unique_terms = set().union(*user_terms_by_turn.values())
        first_said_at = min((turn.said_at for turn in selected_turns), default=0)
        prefilter = Prefilter(self._lexicon, unique_terms, quotes.phrases)
        replies: list[tuple[int, Set[int], bool]] = []
        preceding_texts: dict[int, str] = {}  # retained turn id -> the forgotten text before it
        open_prompt, previous_turn, turns_to_erase = None, None, self.selection.turns
        all_turns = texts.stream_turns(self._session, self.space, "chat", "role", "said_at")
        for turn, text, hidden_content in all_turns if self.selection else ():
            turn_id, chat, role, said_at, _, _ = turn
            if previous_turn and previous_turn[0] in turns_to_erase and turn_id not in turns_to_erase:
                preceding_texts[turn_id] = previous_turn[1]
            previous_turn, is_user_message = (turn_id, text), role == Role.USER
            if is_user_message:
                open_prompt = (chat, user_terms_by_turn[turn_id]) if turn_id in user_terms_by_turn else None
            if turn_id in turns_to_erase:
                continue
            shared_terms, may_quote = prefilter.scan_text(hidden_content or text)
            if (may_quote or hidden_content) and quotes.is_quoted_in(text or hidden_content):
                self._select_turns([turn_id], _REASON_QUOTE)
                continue
            if may_quote and quotes.is_quoted_in(hidden_content):
                self.selection.trimmed_turns[turn_id] = _REASON_HIDDEN_CONTENT
            if is_user_message or said_at < first_said_at:
                unique_terms -= shared_terms
            elif open_prompt and open_prompt[0] == chat:
                replies.append((turn_id, shared_terms & open_prompt[1], True))
                open_prompt = None if text else open_prompt
            elif shared_terms:
                replies.append((turn_id, shared_terms, False))
        self._select_answer_facts(preceding_texts)
        non_fact_memos = (
            texts.list_unerased_memos(self._session, self.space, _NON_FACT_KINDS) if quotes.phrases else ()
        )
        for memo in non_fact_memos:
            if memo.is_regenerable and quotes.is_quoted_in(memo.text):
                self.selection.memos.setdefault(memo.id, _REASON_QUOTE)
        replies_with_unique_terms = [
            (turn_id, terms & unique_terms, is_direct_reply)
            for turn_id, terms, is_direct_reply in replies
            if terms & unique_terms
        ]
        return self._select_dependent_replies(replies_with_unique_terms, target)

    def _select_dependent_replies(
        self, replies: list[tuple[int, Set[int], bool]], target: ErasureTarget
    ) -> set[int]:
        direct_reply_ids = [
            turn_id for turn_id, _, is_direct_reply in replies if is_direct_reply and not target.keep_replies
        ]
        turns_by_id = {turn.id: turn for turn in texts.stream_message_texts(self._session, direct_reply_ids)}
        dependent_replies = []
        for turn_id, shared_terms, _ in replies:
            if not (turn := turns_by_id.get(turn_id)):
                self.similar_turns.append(turn_id)
            elif turn.text and shared_terms.isdisjoint(self._lexicon.extract_terms(turn.text)):
                self.selection.trimmed_turns[turn_id] = _REASON_HIDDEN_CONTENT
            else:
                dependent_replies.append(turn)
        self._select_turns((turn.id for turn in dependent_replies), "a reply that echoes it")
        self._select_copies(dependent_replies)
        del self.similar_turns[_MAX_SIMILAR_ITEMS:]
        return {turn.id for turn in dependent_replies}

    def _select_answer_facts(self, preceding_texts: dict[int, str]) -> None:
        """Select built-in facts that quote a forgotten question.

        A fact from a short answer does so without citing it.
        """
        builtin_memos = (
            memo
            for memo in memos.find_citing_memos(self._session, preceding_texts)
            if memo.origin == MemoOrigin.BUILTIN
        )
        questions = {
            memo.id: question for memo in builtin_memos if (question := get_quoted_question(memo.text))
        }
        for memo_id, source_ids in memos.get_cited_turn_ids(self._session, questions).items():
            normalized_texts = (
                normalize_text(preceding_texts.get(turn_id, "").replace('"', "'")) for turn_id in source_ids
            )
            if any(normalize_text(questions[memo_id]) in text for text in normalized_texts):
                self.selection.memos.setdefault(memo_id, _REASON_QUOTE)
