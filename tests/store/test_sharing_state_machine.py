"""Stateful property test: no block has text from outside the speaker's identity or audience."""

import itertools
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
from memoryd.services.forgetting.plan import ErasureTarget
from memoryd.services.spaces import SpaceChange
from memoryd.store.messages import messages
from tests.helpers.database import get_database
from tests.helpers.extraction import day_to_datetime

pytestmark = pytest.mark.postgres

SPACE_INDEXES, INDEXES = st.integers(0, 2), st.integers(0, 20)
CHARACTER = "Ilse"
QUESTION = [{"role": "user", "content": "What is my city, as of which note?"}]
RUN_COUNTER = itertools.count()


@dataclass
class Statement:
    id: int
    space: str
    city: str  # unique; also the name of its chat
    is_real: bool
    is_witnessed: bool  # by CHARACTER
    is_private: bool = False
    is_deleted: bool = False


class SharingStateMachine(RuleBasedStateMachine):
    def __init__(self, memory):
        super().__init__()
        self.memory, self.run_name, self.statements = memory, f"run {next(RUN_COUNTER)}", []
        self.spaces = [f"{self.run_name} space {index}" for index in range(3)]
        self.identities = {}

    def list_live_statements(self):
        return [statement for statement in self.statements if not statement.is_deleted]

    def get_statement(self, index):
        return (statements := self.list_live_statements())[index % len(statements)]

    def find_fact(self, statement):
        facts = self.memory.queries.list_facts(statement.space, history=True)
        return next(fact for fact in facts if statement.city in fact.text)

    def is_same_identity(self, space, other):
        return space == other or (self.identities[space] and self.identities[space] == self.identities[other])

    def is_visible(self, statement, space):
        is_shared = statement.is_real and not statement.is_private
        return not statement.is_deleted and (
            statement.space == space or (is_shared and self.is_same_identity(space, statement.space))
        )

    @initialize()
    def create_spaces(self):
        for index, identity in enumerate(("a", "a", "")):
            self.set_identity(index, identity)
            self.add_statement(index, "real")

    @rule(space_index=SPACE_INDEXES, identity=st.sampled_from(["a", "b", ""]))
    def set_identity(self, space_index, identity):
        space = self.spaces[space_index]
        self.identities[space] = identity and f"{self.run_name} {identity}"
        self.memory.spaces.update_space(space, SpaceChange(identity=self.identities[space]))

    @rule(space_index=SPACE_INDEXES, kind=st.sampled_from(["real", "story", "whisper"]))
    def add_statement(self, space_index, kind):
        space, number = self.spaces[space_index], len(self.statements)
        city = f"Town{chr(97 + number)}x"
        role, name = ("assistant", "Wren") if kind == "story" else ("user", "Ada")
        text, audience = f"My city is {city}, as of note {city}", ["Wren"] if kind == "whisper" else None
        message = Message(role, text, name, day_to_datetime(number), audience=audience)
        [turn_id] = self.memory.ingestion.add_messages(space, city, [message])
        self.statements.append(Statement(turn_id, space, city, kind != "story", kind != "whisper"))
        self.memory.consolidation.compact_spaces([space])

    @precondition(list_live_statements)
    @rule(index=INDEXES)
    def make_fact_private(self, index):
        statement = self.get_statement(index)
        self.memory.editor.set_private(statement.space, self.find_fact(statement).id)
        statement.is_private = True

    @precondition(list_live_statements)
    @rule(index=INDEXES, space_index=SPACE_INDEXES)
    def move_chat(self, index, space_index):
        statement = self.get_statement(index)
        self.memory.spaces.move_chat(statement.space, statement.city, self.spaces[space_index])
        statement.space = self.spaces[space_index]

    @precondition(list_live_statements)
    @rule(index=INDEXES)
    def retract_message(self, index):
        statement = self.get_statement(index)
        with get_database(self.memory).write(statement.space) as tx:
            messages.retract_messages(tx, [statement.id])
        statement.is_deleted = True

    @precondition(list_live_statements)
    @rule(index=INDEXES, space_index=SPACE_INDEXES)
    def forget_city(self, index, space_index):
        statement, space = self.get_statement(index), self.spaces[space_index]
        statement.is_private = self.find_fact(statement).private
        self.memory.forgetting.erase_target(space, ErasureTarget(text=statement.city))
        statement.is_deleted = self.is_visible(statement, space)

    @invariant()
    def check_blocks_have_only_visible_text(self):
        for space in self.spaces:
            request = PromptRequest(space, QUESTION, blocks_only=True, static={"char": CHARACTER})
            prompt = self.memory.context.assemble_prompt(request)
            blocks = prompt.stable_block + prompt.turn_block
            for statement in self.statements:
                if not (self.is_visible(statement, space) and statement.is_witnessed):
                    assert statement.city not in blocks
                if statement.space != space:
                    assert f"note {statement.city}" not in blocks

    @invariant()
    def check_latest_shared_fact_is_current_in_every_space(self):
        for space in self.spaces:
            shared_facts = [
                fact
                for statement in self.list_live_statements()
                if statement.is_real and self.is_same_identity(space, statement.space)
                if not (fact := self.find_fact(statement)).private
            ]
            current_ids = {fact.id for fact in self.memory.queries.list_facts(space)}
            assert not shared_facts or shared_facts[-1].id in current_ids


def test_sharing_invariants_hold_for_random_operation_sequences(extracting_memory):
    test_settings = settings(max_examples=6, stateful_step_count=14)
    run_state_machine_as_test(lambda: SharingStateMachine(extracting_memory), settings=test_settings)
