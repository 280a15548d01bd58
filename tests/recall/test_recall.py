"""Recall results and ranking, with the real database and embedder."""

from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from memoryd.core.errors import InvalidInputError, TooLargeError
from memoryd.core.types import LinkRelation, MemoKind, Message, RetirementReason
from memoryd.store.memos import memos
from memoryd.store.messages import messages, turns
from memoryd.store.search import queries as store
from memoryd.store.tables import Memo
from tests.helpers.database import get_database

START = datetime(2025, 1, 6, 12, tzinfo=UTC)
CHAT_TEXTS = [
    "I adopted a beagle called Biscuit from the shelter",
    "My sister Ingrid is a nurse in Bergen",
    "I follow G2 in League of Legends",
    "We repainted the kitchen a pale green",
    "I'm allergic to walnuts",
    "My car is a twelve-year-old Skoda",
]


def add_indexed_messages(
    memory, *texts, space="default", chat="main", start=START, interval=timedelta(days=1), embed=True
):
    """Store `texts`, `interval` apart, and return their ids.

    Each is a string or a (role, name, text) tuple.
    """
    message_fields = [("user", None, text) if isinstance(text, str) else text for text in texts]
    new_messages = [
        Message(role, text, name, start + index * interval)
        for index, (role, name, text) in enumerate(message_fields)
    ]
    ids = memory.ingestion.add_messages(space, chat, new_messages)
    while embed and memory.recall.index_pending():
        pass
    return ids


def add_memo(memory, text, *source_ids, kind=MemoKind.FACT, replaces=None, **fields):
    with get_database(memory).write("default") as tx:
        draft = Memo(space=tx.space, kind=kind, text=text, said_at=tx.now, **fields)
        memo = memos.add_memo(tx, draft, list(turns.load_turns(tx.session, source_ids).values()))
        if replaces:
            memos.add_link(tx, memo.id, *replaces)
        memos.update_statuses(tx, [memo.id])
    memory.recall.index_pending()
    return memo.id


def search_texts(memory, query, space="default", **options):
    return [hit.text for hit in memory.recall.search(space, query, **options)]


def test_vector_search_matches_without_shared_terms(memory):
    add_indexed_messages(memory, *CHAT_TEXTS)
    (hit,) = memory.recall.search("default", "what dog do I have?", k=1)
    assert hit.text == CHAT_TEXTS[0]
    assert (hit.explain["keyword_rank"], hit.explain["vector_rank"]) == (None, 1)


def test_message_is_searchable_before_it_is_embedded(memory):
    add_indexed_messages(memory, *CHAT_TEXTS)
    add_indexed_messages(memory, "The locker code is hidden in the atlas", embed=False)
    assert memory.recall.count_unindexed() == 1
    assert search_texts(memory, "where is the locker code?", relevant_only=True)[0].startswith(
        "The locker code"
    )


def test_long_message_is_matched_by_its_last_sentence(memory):
    long_text = (
        "The quarterly report covers revenue, costs and staffing. " * 150 + "I breed tarantulas in the attic."
    )
    add_indexed_messages(memory, *CHAT_TEXTS, long_text)
    assert (
        search_texts(memory, "tarantulas")[0]
        == search_texts(memory, "who keeps big spiders upstairs?")[0]
        == long_text
    )


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("我的猫叫小白", "小白"),
        ("我的猫叫小白", "猫"),
        ("昨日は東京でラーメンを食べました", "ラーメン"),
        ("나는 서울에서 살아요", "서울"),
        ("Моего кота зовут Пётр", "петр"),
        ("We met at the Café Zürich", "cafe zurich"),
        ("मुझे किताबें पसंद हैं", "किताबें"),
        ("I bought two kayaks", "buying a kayak"),
    ],
)
def test_keyword_search_supports_all_scripts(memory, text, query):
    add_indexed_messages(memory, *CHAT_TEXTS, "今天天气很好", "Погода хорошая", text, embed=False)
    (hit,) = memory.recall.search("default", query)
    assert hit.text == text
    assert hit.explain["keyword_rank"] == 1


def test_any_text_is_valid_query(memory):
    add_indexed_messages(memory, *CHAT_TEXTS, ("assistant", "Ada Will", "Hello"))
    edge_case_queries = [
        "31.02.2024",
        "0月0日",
        "99 years ago",
        "may 0",
        "İ",
        '"a" AND (b',
        "\0",
        "\ud800",
        "Ada's",
        "?",
        " ",
    ]

    @settings(max_examples=60)
    @given(
        st.lists(st.text() | st.sampled_from(edge_case_queries), max_size=4).map(" ".join),
        st.lists(st.text(), max_size=2),
    )
    def assert_search_succeeds(query, history):
        scores = [hit.score for hit in memory.recall.search("default", query, history=history)]
        assert scores == sorted(scores, reverse=True)
        assert len(scores) == (7 if query.split() else len(scores))

    assert_search_succeeds()
    assert search_texts(memory, "walnuts " * 12_000)[0] == CHAT_TEXTS[4]


def test_invalid_arguments_are_rejected(memory):
    with pytest.raises(TooLargeError):
        search_texts(memory, "x" * 100_001)
    with pytest.raises(InvalidInputError, match="k must"):
        search_texts(memory, "x", k=0)
    with pytest.raises(InvalidInputError, match="'memo' is not one of"):
        search_texts(memory, "x", kinds=["memo"])


def test_date_expression_boosts_messages_in_that_period(memory):
    now = datetime.now(UTC)
    for days, dish in ((200, "risotto"), (7, "goulash"), (60, "paella")):
        add_indexed_messages(memory, f"I cooked {dish}", start=now - timedelta(days=days))
    assert search_texts(memory, "What did I cook last week?")[0] == "I cooked goulash"
    assert (
        search_texts(memory, f"What did I cook in {now - timedelta(days=200):%B}?")[0] == "I cooked risotto"
    )


def test_speaker_named_in_query_ranks_first(memory):
    add_indexed_messages(memory, ("user", "Mira", "I play the cello"), ("user", "Tom", "I play the drums"))
    add_indexed_messages(
        memory,
        ("assistant", None, "Try the Ithaca ferry"),
        ("user", None, "Maybe the Corfu ferry"),
        space="b",
    )
    assert search_texts(memory, "What does Tom play?")[0] == "I play the drums"
    assert search_texts(memory, "What is Mira's instrument?")[0] == "I play the cello"
    assert "Ithaca" in search_texts(memory, "Which ferry did you suggest?", "b")[0]
    assert "Corfu" in search_texts(memory, "Which ferry was I considering?", "b")[0]


def test_addressed_speaker_is_not_boosted(memory):
    add_indexed_messages(
        memory, ("assistant", "Mira", "I love the harbour at dawn"), ("user", None, "I live in Leeds")
    )
    assert search_texts(memory, "Hey Mira, what's up?", relevant_only=True) == []
    assert search_texts(memory, "what does Mira love", relevant_only=True)[0] == "I love the harbour at dawn"
    hits = memory.recall.search("default", "Mira, where do I live?")
    assert [hit.text for hit in hits if "speaker" in hit.explain["boosts"]] == ["I live in Leeds"]


def test_answer_is_matched_through_preceding_question(memory):
    add_indexed_messages(memory, *CHAT_TEXTS, "Probably Lisbon")
    exchange = [("assistant", None, "Where will you spend your honeymoon?"), "Probably Madeira"]
    add_indexed_messages(memory, *exchange, start=START + timedelta(days=30), interval=timedelta(minutes=1))
    assert "Probably Madeira" in search_texts(memory, "Where is my honeymoon?", k=2)


def test_follow_up_query_uses_history(memory):
    add_indexed_messages(memory, *CHAT_TEXTS, "Nadia's sister is a pilot", "Olga's sister is a baker")
    for name in ("Nadia", "Olga"):
        history = [f"Tell me about {name}", f"{name} is a friend of yours."]
        assert name in search_texts(memory, "and her sister?", history=history, relevant_only=True)[0]
    assert search_texts(memory, "What was that car I had?", history=history)[0] == CHAT_TEXTS[5]


@pytest.mark.parametrize(
    "query", ["hi!", "Thanks, that helps", "How are you?", "What's the capital of Peru?", ""]
)
def test_relevance_threshold_excludes_greetings_and_unrelated_queries(memory, query):
    add_indexed_messages(memory, *CHAT_TEXTS, "hi!", "How are you?")
    assert search_texts(memory, query, history=CHAT_TEXTS[:2], relevant_only=True) == []


def test_relevance_threshold_returns_only_relevant_hits(memory):
    add_indexed_messages(memory, *CHAT_TEXTS)
    assert search_texts(memory, "when does G2 play the next time?", relevant_only=True) == [CHAT_TEXTS[2]]


def test_fact_replaces_its_source_message_in_results(memory):
    ids = add_indexed_messages(memory, *CHAT_TEXTS)
    fact_id = add_memo(memory, "The user follows G2 in League of Legends", ids[2])
    hits = memory.recall.search("default", "when does G2 play?")
    assert (hits[0].kind, hits[0].id, hits[0].sources) == ("fact", fact_id, [str(ids[2])])
    assert CHAT_TEXTS[2] not in [hit.text for hit in hits]
    assert search_texts(memory, "when does G2 play?", kinds=["message"])[0] == CHAT_TEXTS[2]


def test_fact_cites_sources_of_its_duplicates(memory):
    first_id, second_id = add_indexed_messages(memory, "I love tea", "Tea is my favourite")
    fact_id = add_memo(memory, "The user loves tea", first_id)
    add_memo(memory, "The user's favourite is tea", second_id, replaces=(fact_id, LinkRelation.SAME))
    (hit,) = memory.recall.search("default", "tea")
    assert (hit.id, hit.turn_ids) == (fact_id, [first_id, second_id])


def test_correction_outranks_corrected_message(memory):
    old_text, new_text = "I prefer Aela as my companion in Skyrim", "Actually it's Serana these days"
    ids = add_indexed_messages(memory, old_text, *CHAT_TEXTS, new_text)
    stale_fact_id = add_memo(memory, "The user's Skyrim companion is Aela", ids[0])
    add_memo(
        memory, "The user travels with Serana", ids[-1], replaces=(stale_fact_id, LinkRelation.CONFLICTS)
    )
    assert search_texts(memory, old_text, k=2) == ["The user travels with Serana", old_text]
    assert search_texts(memory, old_text, k=2, kinds=["message"]) == [new_text, old_text]
    historical_texts = search_texts(memory, old_text, as_of=(START + timedelta(days=2)).timestamp())
    assert historical_texts[0] == "The user's Skyrim companion is Aela"
    assert sorted(historical_texts[1:]) == sorted(CHAT_TEXTS[:2])


def test_manually_edited_fact_replaces_its_source_in_results(memory):
    (source_id,) = add_indexed_messages(memory, "I live in Leeds")
    memory.editor.edit_memo(
        "default", add_memo(memory, "The user lives in Leeds", source_id), "The user lives in York"
    )
    assert search_texts(memory, "I live in Leeds") == ["The user lives in York"]


def test_as_of_ranks_correction_valid_at_that_time_first(memory):
    texts = ["I live in Leeds", "Moved to York", "Now it's Bath"]
    ids, fact_id = add_indexed_messages(memory, *texts), None
    for text, source_id in zip(texts, ids, strict=True):
        fact_id = add_memo(memory, text, source_id, replaces=fact_id and (fact_id, LinkRelation.CONFLICTS))
    as_of_time = (START + timedelta(hours=36)).timestamp()
    assert search_texts(memory, texts[0], kinds=["message"], as_of=as_of_time) == [texts[1], texts[0]]


def test_as_of_finds_correction_whose_successor_later_expired(memory):
    texts = ["I fly on Monday", "Make that Friday", "The strike has grounded me"]
    ids, fact_id = add_indexed_messages(memory, *texts), None
    for text, source_id in zip(texts, ids, strict=True):
        fact_id = add_memo(
            memory,
            text,
            source_id,
            replaces=fact_id and (fact_id, LinkRelation.CONFLICTS),
            data={"span": "event"},
        )
    with get_database(memory).write("default") as tx:
        last_fact = memos.load_memos(tx.session, [fact_id])[fact_id]
        last_fact.expires_at = (START + timedelta(days=4)).timestamp()
        memos.retire_memo(tx, last_fact, RetirementReason.EXPIRED, "it was a passing state")
        memos.update_statuses(tx, [fact_id])
    timestamps = [(START + timedelta(days=days)).timestamp() for days in (0.5, 1.5, 3, 5)]
    top_texts = [
        search_texts(memory, texts[0], kinds=["message"], as_of=timestamp)[0] for timestamp in timestamps
    ]
    assert top_texts == [*texts, texts[0]]


def test_withdrawn_and_disabled_memos_are_not_returned(memory):
    add_indexed_messages(memory, *CHAT_TEXTS)
    lore_id = add_memo(
        memory, "A walled city", kind=MemoKind.LORE, subject="Karthos", data={"keys": ["citadel"]}
    )
    add_memo(
        memory,
        "A drowned city",
        kind=MemoKind.LORE,
        subject="Ys",
        data={"keys": ["citadel"], "disable": True},
    )
    assert search_texts(memory, "citadel", kinds=["lore"]) == ["A walled city"]
    with get_database(memory).write("default") as tx:
        memos.retire_memo(
            tx, memos.load_memos(tx.session, [lore_id])[lore_id], RetirementReason.DISMISSED, "by hand"
        )
        memos.update_statuses(tx, [lore_id])
    assert (
        search_texts(memory, "citadel", kinds=["lore"])
        == search_texts(memory, "city", kinds=["lore"], as_of=4e9)
        == []
    )


def test_restored_fact_is_found_by_vector_search(memory):
    fact_id = add_memo(memory, CHAT_TEXTS[0])
    memory.editor.withdraw_memo("default", fact_id)
    memory.recall.drop_index("default")
    assert search_texts(memory, "my dog") == []
    memory.editor.restore_memo("default", fact_id)
    assert search_texts(memory, "my dog") == [CHAT_TEXTS[0]]


def test_edits_and_retractions_apply_immediately(memory):
    ids = add_indexed_messages(memory, *CHAT_TEXTS)
    assert search_texts(memory, "walnuts")[0] == CHAT_TEXTS[4]
    with get_database(memory).write("default") as tx:
        messages.edit_messages(tx, {ids[4]: Message("user", "I'm allergic to shellfish")})
        messages.retract_messages(tx, [ids[0]])
    assert sorted(search_texts(memory, "shellfish walnuts beagle")) == sorted(
        [*CHAT_TEXTS[1:4], CHAT_TEXTS[5], "I'm allergic to shellfish"]
    )


def test_branch_produces_no_duplicate_hits(memory):
    add_indexed_messages(memory, *CHAT_TEXTS)
    add_indexed_messages(memory, *CHAT_TEXTS, chat="branch")
    assert sorted(search_texts(memory, "my beagle")) == sorted(CHAT_TEXTS)


def test_space_searches_other_spaces_only_if_listed_in_reads(memory):
    add_indexed_messages(memory, *CHAT_TEXTS)
    add_indexed_messages(memory, "The dragon sleeps", CHAT_TEXTS[0], space="story")
    assert CHAT_TEXTS[4] not in search_texts(memory, "walnuts", "story")
    with get_database(memory).write("story") as tx:
        tx.update_space(reads=["default", "missing"])
    hits = memory.recall.search("story", "walnuts")
    assert hits[0].text == CHAT_TEXTS[4]
    assert hits[0].space == "default"
    assert len(hits) == len(CHAT_TEXTS) + 1
    assert "The dragon sleeps" not in search_texts(memory, "dragon")


def test_similar_facts_returns_cosines_of_current_facts(memory, embedder):
    ids = [memory.editor.add_fact("default", text).id for text in CHAT_TEXTS]
    memory.editor.withdraw_memo("default", ids[5])
    exact_matches, near_matches = memory.recall.find_similar_facts(
        "default", [CHAT_TEXTS[0], "My Skoda hit a dog"], 2
    )
    assert exact_matches[0] == (ids[0], pytest.approx(1, abs=0.01))
    cosine = embedder.embed_query("My Skoda hit a dog") @ embedder.embed_query(CHAT_TEXTS[0])
    assert near_matches[0] == (ids[0], pytest.approx(cosine, abs=0.02))


def test_recall_route_accepts_all_options(memory, api):
    memory.ingestion.add_messages(
        "s", "main", [Message("user", text, "Al", START, f"m{n}") for n, text in enumerate(CHAT_TEXTS)]
    )
    body = {"space": "s", "query": "walnuts", "k": 1, "kinds": ["message"], "explain": True, "history": None}
    (hit,) = api.post("/v1/recall", json=body).json()["hits"]
    assert (hit["text"], hit["sources"], hit["created_at"]) == (CHAT_TEXTS[4], ["m4"], "2025-01-06T12:00:00Z")
    assert hit["explain"]["keyword_rank"] == 1
    assert api.post("/v1/recall", json=body | {"as_of": "2025-01-05"}).json() == {"hits": []}
    assert api.post("/v1/recall", json=body | {"space": "unknown"}).json() == {"hits": []}
    assert api.post("/v1/recall", json=body | {"as_of": "whenever"}).status_code == 400
    assert api.post("/v1/recall", json=body | {"k": 201}).status_code == 422


def test_query_command_embeds_pending_messages_and_explains_ranking(memory, cli):
    add_indexed_messages(memory, *CHAT_TEXTS[1:], "I adopted a puppy, a beagle \x1b[0m [b]", embed=False)
    _, row = cli("query", "what dog do I have?", "-k", 1, "--explain").stdout.splitlines()
    assert "beagle \ufffd[0m [b]" in row
    assert "vector #1" in row
    assert "speaker +" in row


def test_chat_moved_during_search_is_excluded_from_results(memory, monkeypatch):
    add_indexed_messages(memory, *CHAT_TEXTS)
    read_turns = store.fetch_live_turns

    def move_then_read(db, ids):
        monkeypatch.setattr(store, "fetch_live_turns", read_turns)
        with db.write("default") as tx:
            messages.move_chat(tx, "main", "private")
        return read_turns(db, ids)

    monkeypatch.setattr(store, "fetch_live_turns", move_then_read)
    assert memory.recall.search("default", "beagle", k=1) == []
    assert "beagle" in memory.recall.search("private", "beagle", k=1)[0].text
