"""Stateful property test: no prompt carries text from outside its character's audience."""

import itertools
import json
from dataclasses import dataclass

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from memoryd.context.assembler import PromptRequest
from memoryd.core.types import Message
from tests.helpers.extraction import build_llm_response, day_to_datetime, execute_sql, parse_chat_lines

pytestmark = pytest.mark.postgres

CHARACTERS = ("Mira", "Tom")
AUDIENCES = st.sampled_from([["Mira"], ["Tom"], None, ["Mira", "Tom"], []])
ATTRIBUTES = st.sampled_from(["city", "hideout"])
INDEXES = st.integers(0, 20)
QUESTION = {"role": "user", "content": "What is my city, and what is my hideout?"}
SPACE_COUNTER = itertools.count()


@dataclass
class Statement:
    id: int
    value: str  # a word that occurs in no other statement
    audience: list[str] | None


def build_response_with_summary(request):
    """Extract facts, and copy every message of the batch into a summary and a lore note."""
    response = build_llm_response(request)
    if request.name == "extraction":
        lines = parse_chat_lines(request)
        text = " ".join(text for _, _, text in lines)
        note = {"title": "Atlas", "keys": ["Atlas"], "text": text, "from": f"1-{len(lines)}"}
        response |= {"summary": text, "lore": [note]}
    return response


class AudienceStateMachine(RuleBasedStateMachine):
    def __init__(self, memory):
        super().__init__()
        self.memory, self.space = memory, f"group {next(SPACE_COUNTER)}"
        self.statements, self.counter = [], itertools.count()

    def get_statement(self, index):
        return self.statements[index % len(self.statements)]

    def assemble_text(self, char, **options):
        request = PromptRequest(self.space, [QUESTION], static={"char": char}, **options)
        return repr(self.memory.context.assemble_prompt(request))

    @initialize(audiences=st.lists(AUDIENCES, min_size=3, max_size=5))
    def add_history(self, audiences):
        for audience in audiences:
            self.add_statement("city", audience)
        self.compact_space()

    @rule(attribute=ATTRIBUTES, audience=AUDIENCES)
    def add_statement(self, attribute, audience):
        number = next(self.counter)
        value, created_at = f"Town{chr(97 + number)}x", day_to_datetime(number)
        message = Message("user", f"My {attribute} is {value}", created_at=created_at, audience=audience)
        [message_id] = self.memory.ingestion.add_messages(self.space, "main", [message])
        self.statements.append(Statement(message_id, value, audience))

    @rule(index=INDEXES, audience=AUDIENCES)
    def change_message_audience(self, index, audience):
        statement = self.get_statement(index)
        if statement.id is not None:
            statement.audience, text = audience, None if audience is None else json.dumps(audience)
            execute_sql(
                self.memory, "UPDATE message SET audience = :text WHERE id = :id", text=text, id=statement.id
            )
            self.memory.ingestion.ingest_pending_changes()

    @rule(index=INDEXES, audience=AUDIENCES)
    def correct_fact_audience(self, index, audience):
        statement = self.get_statement(index)
        for fact in self.memory.queries.list_facts(self.space):
            if statement.value in fact.text:
                self.memory.editor.set_audience(self.space, fact.id, audience)
                # The user's choice now outranks the message's audience, so that stays unchanged.
                statement.audience, statement.id = audience, None

    @rule()
    def compact_space(self):
        self.memory.consolidation.compact_spaces([self.space])

    @precondition(lambda self: any(not run.undone for run in self.memory.queries.list_runs(self.space)))
    @rule()
    def undo_last_run(self):
        self.memory.consolidation.undo_run(self.space)

    @invariant()
    def check_prompts_hold_only_witnessed_text(self):
        for char in CHARACTERS:
            blocks_text = self.assemble_text(char, query="My city and hideout in the Atlas")
            window_text = self.assemble_text(char, budget_tokens=4000, stored_chat=True)
            for statement in self.statements:
                if statement.audience is not None and char not in statement.audience:
                    assert statement.value not in blocks_text + window_text
                elif statement.id is not None:
                    assert statement.value in window_text

    def teardown(self):
        self.compact_space()


def test_prompts_hold_only_witnessed_text_for_random_operation_sequences(llm_memory, llm):
    llm.respond = build_response_with_summary
    test_settings = settings(max_examples=6, stateful_step_count=10)
    run_state_machine_as_test(lambda: AudienceStateMachine(llm_memory), settings=test_settings)
