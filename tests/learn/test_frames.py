"""Tests of the judgement of role-play, with the real embedder and database. The chats are model-written."""

from datetime import timedelta

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.core.types import Message
from memoryd.learn.builtin.narration import Narration, classify_narration
from memoryd.learn.builtin.ordinary_words import is_ordinary_word
from tests.helpers.extraction import START_TIME, build_extraction, build_fact, get_requests

PROSE_CHAT = [
    'Wren: The cat slips in out of the rain. "Is this the inn?" she asks.',
    'I kneel and scratch her chin. "Come in," I say. "I have kept this inn for twenty years."',
    'Wren: She shakes the water from her fur. "Do you live alone?"',
    "I nod slowly. I walk over to the door and bolt it.",
    'Wren: "Sensible," she murmurs.',
    "I have a daughter called Isolde. I work as a ferryman in winter.",
    'Wren: She blinks. "And where is she now?"',
    '"She lives in Dunmarrow," I reply, looking away.',
]
COMPANION_CHAT = [
    'Juno: *She looks up from her book and pats the sofa beside her.* "There you are."',
    "*flops down* work was awful today. I work as a pharmacist and we were two people short",
    'Juno: *She winces.* "That sounds exhausting."',
    "*sighs* yeah. my sister Priya is visiting on Saturday at least",
    'Juno: *She smiles.* "Shall we plan a dinner?"',
    "I am allergic to sesame.",
]


def add_chat(memory, lines, day=0, one_batch=True):
    """Add and extract `lines`. A line that starts with a name and a colon is a character's."""
    for minute, line in enumerate(lines):
        name, separator, text = line.partition(": ")
        created_at = START_TIME + timedelta(days=day, minutes=minute)
        if separator and name.isalpha():
            message = Message("assistant", text, None if name == "A" else name, created_at)
        else:
            message = Message("user", line, None, created_at)
        memory.ingestion.add_messages("default", "main", [message])
        if not one_batch or minute == len(lines) - 1:
            memory.consolidation.compact_spaces()


def join_facts(memory, frame):
    return " | ".join(fact.text for fact in memory.queries.list_facts("default") if fact.frame == frame)


def is_story_chat(memory):
    """Return whether a prompt omits the real date, as it does for role-play."""
    now, messages = START_TIME + timedelta(days=40), [{"role": "user", "content": "Go on."}]
    prompt = memory.context.assemble_prompt(PromptRequest("default", messages, now=now))
    return f"{now:%Y-%m-%d}" not in prompt.stable_block + prompt.turn_block


@pytest.mark.parametrize("one_batch", [True, False])
def test_prose_role_play_gives_story_facts_without_gestures(memory, one_batch):
    add_chat(memory, PROSE_CHAT, one_batch=one_batch)
    assert not join_facts(memory, "real")
    assert not memory.queries.get_profile("default").text
    story_facts = join_facts(memory, "story")
    assert "Isolde" in story_facts
    assert not [word for word in ("kneel", "nod", "bolt", "blinks", "I say") if word in story_facts]
    assert is_story_chat(memory)


def test_story_survives_a_characters_plain_replies(memory):
    add_chat(
        memory,
        [
            '"Hail them," I say.',
            "Okoro: No answer, sir.",
            "I get up and head for the lift. I am the last captain of the Meridian.",
            "Okoro: Sparks fly from the hatch.",
            "I laughed bitterly and stepped through. I have a brother called Tamsin.",
        ],
    )
    assert not join_facts(memory, "real")
    assert "Tamsin" in join_facts(memory, "story")
    assert "lift" not in join_facts(memory, "story")


def test_story_frame_is_remembered_across_sessions_and_spares_asides(memory):
    add_chat(memory, PROSE_CHAT)
    add_chat(memory, ["I own a vineyard in the hills. ((I live in Leeds))", "Wren: Tell me more."], day=9)
    assert "vineyard" in join_facts(memory, "story")
    assert "Leeds" in join_facts(memory, "real")
    assert "vineyard" not in join_facts(memory, "real")


@pytest.mark.parametrize("one_batch", [True, False])
def test_companion_chat_gives_real_facts(memory, one_batch):
    add_chat(memory, COMPANION_CHAT, one_batch=one_batch)
    real_facts = join_facts(memory, "real")
    assert all(word in real_facts for word in ("pharmacist", "Priya", "sesame"))
    assert "flops" not in real_facts
    assert not is_story_chat(memory)


def test_fictional_persona_without_narration_gives_story_facts(memory):
    add_chat(
        memory,
        [
            "Zee: The reactor is failing. Orders?",
            "I am the captain of the starship Meridian. I was born on Mars.",
            "Zee: Shields at forty percent.",
            "My sister Lyra leads the Vorn fleet. ((I live in Leeds))",
            "Zee: Understood.",
            "sorry, long day at work. I am allergic to sesame.",
        ],
    )
    story_facts, real_facts = join_facts(memory, "story"), join_facts(memory, "real")
    assert all(word in story_facts and word not in real_facts for word in ("Mars", "Lyra"))
    assert all(word in real_facts for word in ("Leeds", "sesame"))


def test_relationship_with_a_character_is_not_real(memory):
    add_chat(
        memory, ["Kai: How was it?", "We got married in Venice last week, you and me. I work as a nurse."]
    )
    assert "Venice" in join_facts(memory, "story")
    assert "nurse" in join_facts(memory, "real")


def test_assistant_chat_returns_to_real_life_after_a_game(memory):
    add_chat(memory, ["Let's play a text adventure.", "A: You step inside the crypt.", "I draw my sword."])
    assert is_story_chat(memory)
    add_chat(memory, ["I work as a midwife.", "A: How can I help with that?"], day=1)
    assert "midwife" in join_facts(memory, "real")
    assert not is_story_chat(memory)


def test_llm_cannot_store_a_real_fact_from_an_established_story(llm_memory, llm):
    facts = [build_fact("User has a daughter called Isolde", 6), build_fact("User lives in Leeds", 9)]
    llm.respond = lambda request: build_extraction(*facts) | {"lines": [], "changes": []}
    add_chat(llm_memory, [*PROSE_CHAT, "(ooc: I live in Leeds)"])
    assert get_requests(llm, "extraction")[0].user.startswith("This chat is role-play.")
    assert join_facts(llm_memory, "story") == "User has a daughter called Isolde"
    assert join_facts(llm_memory, "real") == "User lives in Leeds"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('"Stay back," I warned, and drew the curtain.', Narration.SCENE),
        ("I lean against the wall. I cross my arms.", Narration.SCENE),
        ('Okoro checks the panel. "No answer, sir."', Narration.SCENE),
        ("*hugs you* missed you", Narration.GESTURE),
        ("I take a deep breath.", Narration.GESTURE),
        ('My doctor said, "You need more iron."', Narration.NONE),
        ('I loved "Dune" and I run a bakery. I walk to work.', Narration.NONE),
        ("I always smile at strangers. That is *really* odd.", Narration.NONE),
        ("I nodded off on the train.", Narration.NONE),
    ],
)
def test_classify_narration(text, expected):
    assert classify_narration(text) == expected


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("Hail", '"Hail, traveller!" she calls.', True),
        ("Frost", "Frost covers the road. We slip on the frost.", True),
        ("Deck", "We meet on Deck 7, below the Observation Deck.", True),
        ("Observation", "We meet on the Observation Deck.", True),
        ("Lieutenant", "I salute Lieutenant Okoro.", True),
        ("V4", "The V4 is ready.", True),
        ("Frost", "I ask Frost about the frost.", False),
        ("Isolde", "Isolde went to the market.", False),
    ],
)
def test_is_ordinary_word(key, text, expected):
    assert is_ordinary_word(key, text, "story") == expected
