"""Stateful property test: the memory's invariants hold for seeded random sequences of operations."""

import itertools
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from memoryd.context.assembler import PromptRequest
from memoryd.context.snapshot import SnapshotCache
from memoryd.core.audience import Viewpoint
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.store.system import spaces
from tests.helpers.database import get_database
from tests.helpers.extraction import add_messages, build_llm_response, execute_sql
from tests.helpers.scripted_llm import build_error_reply

pytestmark = pytest.mark.postgres

SPEAKERS = st.sampled_from(["Ada", "Ben"])
CITIES = st.sampled_from(["Oslo", "Rome", "Bern", None])  # None selects a new, unique city name
INDEXES = st.integers(0, 20)
SPACE_COUNTER = itertools.count()


@dataclass
class Statement:
    id: int
    speaker: str
    value: str
    day: float
    text: str
    pruned: bool = False
    withdrawn: bool = False

    @property
    def fact(self):
        return f"{self.speaker}'s city is {self.value}"


class MemoryStateMachine(RuleBasedStateMachine):
    def __init__(self, memory, llm):
        super().__init__()
        self.memory, self.llm, self.space = memory, llm, f"space {next(SPACE_COUNTER)}"
        self.statements, self.forgotten_values, self.pinned_ids = [], [], []
        self.has_undone_review, self.counter = False, itertools.count()
        self.user_lines, self.withdrawn_ids, self.restored_ids = {}, set(), set()
        self.has_restored_fact = False
        self.snapshots = SnapshotCache(memory.settings, memory.recall.lexicon)
        llm.respond = build_llm_response
        self.add_message("Good morning to you", day=-1)

    def add_message(self, text, **options):
        return add_messages(self.memory, text, space=self.space, **options)[0]

    def build_statement_text(self, value):
        number = next(self.counter)
        value = value or f"Town{chr(97 + number // 26)}{chr(97 + number % 26)}x"
        return value, f"My city is {value}, as of note {number}"

    def list_unpruned_statements(self):
        return [statement for statement in self.statements if not (statement.pruned or statement.withdrawn)]

    def update_statement(self, statement, value):
        statement.value, statement.text = self.build_statement_text(value)
        execute_sql(
            self.memory,
            "UPDATE message SET content = :text WHERE id = :id",
            text=statement.text,
            id=statement.id,
        )
        self.memory.ingestion.ingest_pending_changes()

    def list_facts(self, **options):
        return self.memory.queries.list_facts(self.space, **options)

    def list_stated_facts(self, *statuses):
        return [f for f in self.list_facts(history=True) if f.subject != "Cy" and f.status in statuses]

    def list_restorable_facts(self):
        facts = self.list_stated_facts("superseded", "withdrawn")
        return [fact for fact in facts if fact.status == "superseded" or fact.id in self.withdrawn_ids]

    def list_profile_lines(self):
        return [line for line in self.memory.queries.get_profile(self.space).lines if line.kind == "profile"]

    @rule(speaker=SPEAKERS, value=CITIES, day=st.integers(0, 50), should_compact=st.booleans())
    def add_statement(self, speaker, value, day, should_compact):
        value, text = self.build_statement_text(value)
        day += next(self.counter) / 1000
        self.statements.append(
            Statement(self.add_message(text, name=speaker, day=day), speaker, value, day, text)
        )
        if should_compact:
            self.compact_and_check_facts()

    @precondition(list_unpruned_statements)
    @rule(index=INDEXES, value=CITIES)
    def edit_statement(self, index, value):
        self.update_statement(
            self.list_unpruned_statements()[index % len(self.list_unpruned_statements())], value
        )

    @rule(speaker=SPEAKERS, value=CITIES)
    def edit_during_extraction(self, speaker, value):
        def edit_and_reply(request):
            self.llm.respond = build_llm_response
            self.update_statement(self.statements[-1], value)
            return build_llm_response(request)

        self.compact_and_check_facts()
        self.add_statement(speaker, None, 25, should_compact=False)
        self.llm.respond = edit_and_reply
        self.compact_and_check_facts()

    @precondition(list_unpruned_statements)
    @rule(index=INDEXES)
    def delete_statement(self, index):
        statement = self.list_unpruned_statements()[index % len(self.list_unpruned_statements())]
        execute_sql(self.memory, "DELETE FROM message WHERE id = :id", id=statement.id)
        self.memory.ingestion.ingest_pending_changes()
        self.statements.remove(statement)

    @precondition(list_unpruned_statements)
    @rule()
    def prune_all_messages(self):
        execute_sql(self.memory, "DELETE FROM message WHERE space = :space", space=self.space)
        self.memory.ingestion.ingest_pending_changes()
        for statement in self.statements:
            statement.pruned = True
        self.add_message("Good morning to you", day=-1)

    @precondition(lambda self: any(statement.value.startswith("Town") for statement in self.statements))
    @rule()
    def forget_and_resend(self):
        statement = next(statement for statement in self.statements if statement.value.startswith("Town"))
        plan = self.memory.forgetting.erase_target(self.space, ErasureTarget(messages=[str(statement.id)]))
        erased_line_ids = {int(item.id) for item in plan.items if item.kind == "profile"}
        self.statements.remove(statement)
        self.forgotten_values.append(statement.value)
        self.user_lines = {i: text for i, text in self.user_lines.items() if i not in erased_line_ids}
        assert self.add_message(statement.text, name=statement.speaker, day=statement.day) is None

    @precondition(lambda self: not self.pinned_ids)
    @rule()
    def pin_user_fact(self):
        self.pinned_ids.append(
            self.memory.editor.add_fact(self.space, "Cy's city is Graz", subject="Cy", pinned=True).id
        )
        self.add_message("My city is Linz", name="Cy")

    @precondition(list_profile_lines)
    @rule(index=INDEXES, should_withdraw=st.booleans())
    def change_profile_line(self, index, should_withdraw):
        line = (lines := self.list_profile_lines())[index % len(lines)]
        if should_withdraw:
            self.memory.editor.withdraw_memo(self.space, line.id)
            self.user_lines.pop(line.id, None)
            self.withdrawn_ids.add(line.id)
        else:
            self.user_lines[line.id] = f"Remark {next(self.counter)} by the user"
            self.memory.editor.edit_memo(self.space, line.id, self.user_lines[line.id])

    @precondition(lambda self: self.list_stated_facts("current"))
    @rule(index=INDEXES)
    def withdraw_fact(self, index):
        fact = (facts := self.list_stated_facts("current"))[index % len(facts)]
        revived_facts = self.memory.editor.withdraw_memo(self.space, fact.id)
        expected_ids = {other.id for other in (*facts, *revived_facts)} - {fact.id}
        assert {other.id for other in self.list_stated_facts("current")} == expected_ids
        self.withdrawn_ids.add(fact.id)
        self.restored_ids.discard(fact.id)
        for statement in self.statements:
            statement.withdrawn |= str(statement.id) in fact.sources

    @precondition(list_restorable_facts)
    @rule(index=INDEXES)
    def restore_fact(self, index):
        fact = (facts := self.list_restorable_facts())[index % len(facts)]
        history = self.memory.queries.get_memo_detail(self.space, fact.id).history
        self.memory.editor.restore_memo(self.space, fact.id)
        detail = self.memory.queries.get_memo_detail(self.space, fact.id)
        assert (detail.status, [m.id for m in detail.history]) == ("current", [m.id for m in history])
        self.withdrawn_ids.discard(fact.id)
        self.restored_ids |= {fact.id} if fact.status == "superseded" else set()
        self.has_restored_fact = True
        for statement in self.statements:
            statement.withdrawn &= str(statement.id) not in detail.sources

    @rule()
    def simulate_llm_outage(self):
        pending_count = self.memory.status.get_status([self.space]).pending
        original_facts = self.list_facts(history=True)
        self.llm.respond = lambda _: build_error_reply(503)
        self.memory.learner.extract_due_chats()
        self.llm.respond = build_llm_response
        self.memory.learner.throttle.reset_backoff()
        assert self.memory.status.get_status([self.space]).pending == pending_count
        assert self.list_facts(history=True) == original_facts

    @precondition(lambda self: any(not run.undone for run in self.memory.queries.list_runs(self.space)))
    @rule()
    def undo_last_run(self):
        changes = self.memory.consolidation.undo_run(self.space).changes
        self.has_undone_review |= any(change.action != "profile" for change in changes)

    @rule()
    def compact_and_check_facts(self):
        self.memory.consolidation.compact_spaces([self.space])
        assert self.memory.status.get_status([self.space]).pending == 0
        facts = self.list_facts()
        for speaker in ("Ada", "Ben"):
            speaker_statements = sorted(
                (
                    statement
                    for statement in self.statements
                    if statement.speaker == speaker and not statement.withdrawn
                ),
                key=lambda statement: statement.day,
            )
            current_texts = [fact.text for fact in facts if fact.subject == speaker]
            expected_texts = [statement.fact for statement in speaker_statements[-1:]]
            if self.has_undone_review or self.has_restored_fact:  # both facts may then be current
                assert set(expected_texts) <= set(current_texts)
            else:
                assert current_texts == expected_texts

    @invariant()
    def check_facts_cite_existing_messages(self):
        valid_citations = {(str(statement.id), statement.fact) for statement in self.statements}
        facts = self.list_facts()
        for fact in (fact for fact in facts if fact.subject != "Cy"):
            assert fact.sources
            assert {(source, fact.text) for source in fact.sources} <= valid_citations
        line_texts = {line.text for line in self.memory.queries.get_profile(self.space).lines}
        assert line_texts - set(self.user_lines.values()) <= {fact.text for fact in facts}
        assert set(self.pinned_ids) <= {fact.id for fact in facts}

    @invariant()
    def check_incremental_corrections_match_rebuild(self):
        def get_correction_ids(snapshots):
            with get_database(self.memory).read() as session:
                corrections = snapshots.get_snapshot(
                    session, spaces.get_space(session, self.space), Viewpoint(self.space), "", ""
                ).corrections
            return [
                [
                    (fact.id, is_certain)
                    for fact, is_certain in corrections.find_corrections(
                        statement.text, 0, turn_id=statement.id, memo_id=None, is_complete=True
                    )
                ]
                for statement in self.statements
            ]

        assert get_correction_ids(self.snapshots) == get_correction_ids(
            SnapshotCache(self.memory.settings, self.memory.recall.lexicon)
        )

    @invariant()
    def check_user_changes_hold(self):
        statuses = {m.id: m.status for m in (*self.list_facts(history=True), *self.list_profile_lines())}
        assert all(statuses.get(memo_id) != "current" for memo_id in self.withdrawn_ids)
        assert all(statuses.get(memo_id) != "superseded" for memo_id in self.restored_ids)
        if not (self.user_lines or self.withdrawn_ids):
            return
        request = PromptRequest(self.space, [{"role": "user", "content": "Hi"}], 8000, stored_chat=True)
        prompt = self.memory.context.assemble_prompt(request)
        assert all(text in prompt.stable_block for text in self.user_lines.values())
        current_texts = {fact.text for fact in self.list_facts()}
        for statement in (s for s in self.statements if s.withdrawn and s.fact not in current_texts):
            contents = [m["content"] for m in prompt.messages if statement.text in m["content"]]
            assert all(f"do not use: {statement.fact}]" in content for content in contents)

    @invariant()
    def check_forgotten_values_are_absent(self):
        for value in self.forgotten_values:
            items = [*self.list_facts(history=True), *self.memory.recall.search(self.space, value)]
            assert not any(value in item.text for item in items)

    def teardown(self):
        self.llm.respond = build_llm_response
        self.memory.consolidation.compact_spaces([self.space])


def test_invariants_hold_for_random_operation_sequences(llm_memory, llm):
    test_settings = settings(max_examples=12, stateful_step_count=20)
    run_state_machine_as_test(lambda: MemoryStateMachine(llm_memory, llm), settings=test_settings)
