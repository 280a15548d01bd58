"""Tests of what reaches the turn block on an ordinary chat turn. The chat text is model-written."""

import pytest

from memoryd.context.assembler import PromptRequest
from memoryd.context.excerpts import add_referent
from memoryd.learn.builtin import clauses
from memoryd.recall.index import statements
from memoryd.recall.index.statements import get_statement_parser
from memoryd.services.spaces import SpaceChange
from memoryd.store.messages import messages
from tests.helpers.database import get_database
from tests.helpers.prompts import add_memo, assemble_prompt, build_user_message, store_messages


def store_days(memory, *texts, first_day=0):
    """Store each of `texts` as a user message on a day of its own, and return the ids."""
    return [
        store_messages(memory, build_user_message(text), days=day)[0]
        for day, text in enumerate(texts, first_day)
    ]


def run_turn(memory, text, **options):
    return assemble_prompt(memory, build_user_message(text), **options)


def test_preference_is_injected_in_its_situation(memory):
    store_days(
        memory, "I am strictly vegan.", "My canoe is painted bright green.", "The boiler was serviced."
    )
    [item] = run_turn(memory, "Where should we eat in Lyon?").injected
    assert "vegan" in item.text
    assert item.reason == 'it matters in the situation "choosing where or what to eat"'


@pytest.mark.parametrize(
    "text", ["What is the boiling point of ethanol?", "def add(a, b): return a[b]", "Thanks!"]
)
def test_general_request_gets_no_turn_block(memory, text):
    store_days(
        memory, "I am strictly vegan.", "I studied art history.", "I boil eggs for my son every morning."
    )
    assert run_turn(memory, text).turn_block == ""


def test_questions_and_pleasantries_are_left_out_unless_the_turn_asks_for_them(memory):
    store_days(
        memory,
        "Which hotels in Lisbon are good?",
        "Recommend a hotel in Lisbon",
        "Thanks, that is great! I only stay in hotels with a lift. How was your weekend?",
    )
    [item] = run_turn(memory, "Find me a hotel in Lisbon.").injected
    assert item.text == "[2026-01-12] User: I only stay in hotels with a lift."
    assert "Which hotels in Lisbon" in run_turn(memory, "What did I ask about hotels?").turn_block


def test_fact_is_not_crowded_out_by_long_messages(memory):
    fact_id = add_memo(memory, "Bram hates popcorn.", store_days(memory, "He cannot bear the stuff."))
    story = "At cinema {} the popcorn machine rattled while we queued for tickets and argued about seats. "
    store_days(memory, *(story.format(number) * 6 for number in range(12)), first_day=1)
    prompt = run_turn(memory, "I offer Bram some popcorn.", budget=300, blocks_only=True)
    assert ("fact", fact_id) in [(item.kind, item.id) for item in prompt.injected]
    assert prompt.tokens["total"] <= 300
    assert {item.kind for item in prompt.left_out} == {"message"}
    assert all(item.text not in prompt.turn_block for item in prompt.left_out)


def test_source_accompanies_its_fact_only_if_it_adds_detail(memory):
    plain_id, detailed_id = store_days(
        memory,
        "I have a red canoe.",
        "Picked it up in Tromsø from a retired pilot for 900 kroner, with oak paddles.",
    )
    add_memo(memory, "User has a red canoe.", [plain_id])
    add_memo(memory, "User bought the canoe second-hand.", [detailed_id])
    prompt = run_turn(memory, "Tell me about my canoe.")
    assert prompt.turn_block.count("red canoe") == 1
    [source] = [item for item in prompt.injected if "retired pilot" in item.text]
    assert source.cause == "source"


@pytest.mark.parametrize(
    "text", ["What should I cook when my sister visits?", "Any ideas for Ingrid's visit?"]
)
def test_relative_is_found_by_name_and_by_relation(memory, text):
    store_days(
        memory, "My sister Ingrid lives in Bergen.", "Ingrid keeps bees.", "My sister is colour-blind."
    )
    block = run_turn(memory, text).turn_block
    assert "keeps bees" in block
    assert "colour-blind" in block


def test_short_reply_and_choice_are_given_their_referent(memory):
    options = "You could try:\n1. A rowing machine.\n2. Open-water swimming.\n3. Spin classes."
    for day, (prompt_text, reply) in enumerate(
        [(options, "I'll go with option 2."), ("How often do you swim?", "Twice weekly.")]
    ):
        store_messages(
            memory, {"role": "assistant", "content": prompt_text}, build_user_message(reply), days=day
        )
    block = run_turn(memory, "Which exercise option did I go with?").turn_block
    assert 'I\'ll go with option 2 ["Open-water swimming"].' in block
    block = run_turn(memory, "How often do I swim?").turn_block
    assert '(asked "How often do you swim?") Twice weekly.' in block


def test_settings_cap_facts_and_messages(open_memory, memory):
    places = ["Arran", "Skye", "Mull", "Islay", "Jura", "Tiree"]
    store_days(memory, *(f"I paddled my canoe around {place}." for place in places))
    question = build_user_message("Where have I paddled my canoe?")
    assert len(assemble_prompt(memory, question).injected) == len(places)
    assert len(assemble_prompt(open_memory(context={"messages": 2}), question).injected) == 2


def test_story_recalls_the_characters_lines(memory):
    memory.spaces.update_space("s", SpaceChange(frame="story"))
    line = {"role": "assistant", "name": "Ilse", "content": "The silver key lies under the chapel floor."}
    store_messages(memory, line)
    assert "chapel floor" in run_turn(memory, "*walks up to the locked gate* We need a key.").turn_block


def test_stored_turn_does_not_change_its_own_prompt(memory):
    store_days(memory, "I am strictly vegan.", "I boil eggs for my son every morning.")
    for day, text in enumerate(["Ethanol boils at what temperature", "Where should we eat in Lyon?"], 5):
        expected = run_turn(memory, text).turn_block
        store_days(memory, text, first_day=day)
        assert run_turn(memory, text).turn_block == expected


def test_logged_prompt_keeps_the_reason(memory):
    store_days(memory, "I am strictly vegan.")
    question = build_user_message("Where should we eat in Lyon?")
    [expected] = assemble_prompt(memory, question).injected
    memory.context.assemble_prompt(PromptRequest("s", [question], route="proxy"))
    [logged] = memory.context.list_recent_prompts("s")[0].injected
    assert logged.reason == expected.reason


def test_message_is_injected_before_it_is_embedded(memory):
    store_days(memory, "My cat is Miso")
    prompt = memory.context.assemble_prompt(PromptRequest("s", [build_user_message("Who is Miso?")]))
    assert memory.recall.count_unindexed() == 1
    assert "My cat is Miso" in prompt.turn_block


def test_excerpt_keeps_the_antecedent_of_a_pronoun(memory):
    text = (
        "I took up fencing. It calms my nerves before difficult surgeries, and sharpens my focus "
        + "a great " * 50
        + "deal."
    )
    store_days(memory, text)
    assert "I took up fencing. It calms my nerves" in run_turn(memory, "What calms my nerves?").turn_block


@pytest.mark.parametrize(
    "retraction", ["Not anymore.", "Actually no, scratch that.", "But it didn't work out."]
)
def test_excerpt_keeps_a_retraction(memory, retraction):
    store_days(
        memory, f"I planned to buy a red motorbike for {'long, ' * 70}summer tours of the Alps. {retraction}"
    )
    assert retraction in run_turn(memory, "Which motorbike do I want to buy?").turn_block


@pytest.mark.parametrize("retraction", ["No, scratch that.", "Not anymore."])
def test_builtin_extractor_does_not_quote_a_retracted_sentence(open_memory, retraction):
    memory = open_memory(learn={"idle_seconds": 0})
    texts = [f"I planted {number} apple trees in the orchard behind the barn." for number in range(2, 12)]
    store_days(memory, f"I booked the Hilton in Lisbon for our anniversary. {retraction}", *texts)
    memory.learner.extract_due_chats()
    prompt = run_turn(memory, "Which hotel did I book in Lisbon?")
    assert "apple trees" in prompt.stable_block
    [item] = [item for item in prompt.injected if "Hilton" in item.text]
    assert item.text.endswith(retraction)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("I'm allergic to shellfish, so what can I order?", True),
        ("can you find me a gym i have a bad back", True),
        ("I told you I can't swim.", True),
        ("What should I have for a quick dinner?", False),
        ("What can I cook if I have eggs and rice?", False),
        ("I'm curious, how tall is Mount Everest?", False),
        ("whats the tallest mountain", False),
        ("I'm so proud of you!", False),
    ],
)
def test_assertion_inside_a_question_or_remark_is_a_statement(memory, text, expected):
    [sentence] = get_statement_parser(memory.recall.lexicon).parse_sentences(text, ())
    assert sentence.is_statement == expected


@pytest.mark.parametrize("split", [statements.split_sentences, clauses.split_sentences])
def test_abbreviations_and_dates_do_not_end_a_sentence(split):
    expected = ["Ich fliege am 13. Mai, z. B. nach Rom.", "I like fruit, e.g. pears.", "Do you?"]
    assert split(" ".join(expected)) == expected


@pytest.mark.parametrize(
    ("reply", "previous_text", "expected"),
    [
        ("She came number 2 in spelling.", "1. Call him\n2. Complain", "She came number 2 in spelling."),
        ("I was the first one to finish.", "1. Call him\n2. Complain", "I was the first one to finish."),
        ("Option 2.", "Mains:\n1. Stew\n2. Curry\nDesserts:\n1. Flan\n2. Cake", "Option 2."),
        (
            "Not option 1, I'll take number 2.",
            "1. Visit St. Ives. It is sunny.\n2. Stay home.",
            'Not option 1 ["Visit St. Ives"], I\'ll take number 2 ["Stay home"].',
        ),
    ],
)
def test_option_is_attached_only_to_an_unambiguous_choice(reply, previous_text, expected):
    assert add_referent(reply, previous_text) == expected


def test_referent_is_redacted():
    excerpt = add_referent("Yes.", "Is hunter2xyz99 still your wifi password?")
    assert excerpt == '(asked "Is [secret] still your wifi password?") Yes.'


def test_bare_answer_is_injected_with_its_question(memory):
    store_messages(memory, {"role": "assistant", "content": "Do you have a car?"}, build_user_message("No."))
    store_days(memory, "I am strictly vegan.", "The boiler was serviced.", first_day=1)
    assert '(asked "Do you have a car?") No.' in run_turn(memory, "Do I have a car?").turn_block


def test_current_day_in_the_turn_does_not_admit_old_questions(memory):
    store_days(memory, "Where should we eat in Lisbon?", "I am strictly vegan.")
    [item] = run_turn(memory, "Where should we eat today?").injected
    assert "vegan" in item.text


def test_code_request_gets_the_memory_that_shares_its_identifier(memory):
    store_days(memory, "CreateInvoice must reject totals below one cent.", "I keep bees.")
    [item] = run_turn(memory, "fix this: if (x[0] == nil) { resp = CreateInvoice(w, r) }").injected
    assert "reject totals" in item.text


def test_regeneration_drops_a_retracted_referent(memory):
    asked = {"role": "assistant", "content": "How often do you swim with Torvald?"}
    asked_id, _ = store_messages(memory, asked, build_user_message("Twice weekly."))
    question = build_user_message("How often do I swim?")
    assert "Torvald" in assemble_prompt(memory, question).turn_block
    store_messages(memory, question, days=1, chat="new")
    with get_database(memory).write("s") as tx:
        messages.retract_messages(tx, [asked_id])
    assert "Torvald" not in assemble_prompt(memory, question).turn_block


def test_turn_does_not_wait_while_another_thread_embeds_the_situations(memory):
    store_days(memory, "My canoe is painted bright green.")
    with memory.recall._situations_lock:
        assert "bright green" in run_turn(memory, "What colour is my canoe?").turn_block
