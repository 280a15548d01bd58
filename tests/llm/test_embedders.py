"""Other embedders and languages, and recall without an embedder."""

from datetime import UTC, datetime

import pytest

from memoryd.core.dates.vocabulary import get_date_vocabulary
from memoryd.core.errors import InvalidInputError, UnavailableError
from memoryd.core.types import Message
from memoryd.recall.index import embedding
from memoryd.recall.index.languages import LANGUAGES, get_embedding_settings
from memoryd.recall.index.terms import Lexicon
from memoryd.recall.search.dates import PeriodParser
from memoryd.store.messages import messages
from tests.helpers.database import get_database
from tests.helpers.scripted_llm import Reply, build_error_reply

CHAT_TEXTS = ["I adopted a beagle", "My sister is a nurse", "I drive a Skoda"]


def add_user_messages(memory, texts):
    return memory.ingestion.add_messages("default", "main", [Message("user", text) for text in texts])


def get_top_hit(memory, query):
    """Return the text and vector rank of the best hit for `query`."""
    hit = memory.recall.search("default", query)[0]
    return hit.text, hit.explain["vector_rank"]


@pytest.fixture
def serve_embeddings(llm, embedder):
    """Return a function that serves embeddings from the mock server and returns the matching settings.

    The real embedder's vectors are reversed and truncated to `dimensions`, so they are incompatible with its
    own.
    """

    def configure_endpoint(dimensions):
        def build_reply(request):
            vectors = embedder.embed(request.body["input"])[:, ::-1][:, :dimensions].tolist()
            return Reply(
                body={
                    "data": [{"index": index, "embedding": vector} for index, vector in enumerate(vectors)][
                        ::-1
                    ]
                }
            )

        llm.respond = build_reply
        return {"backend": "remote", "base_url": llm.url, "model": "other", "api_key": "key"}

    return configure_endpoint


@pytest.mark.parametrize("dimensions", [384, 300])
def test_changing_embedder_reindexes_without_mixing_vectors(open_memory, serve_embeddings, llm, dimensions):
    old_memory = open_memory()
    add_user_messages(old_memory, CHAT_TEXTS)
    old_memory.recall.index_pending()
    new_memory = open_memory(embedding=serve_embeddings(dimensions))
    assert new_memory.recall.count_unindexed() == 3
    assert get_top_hit(new_memory, "beagle") == (CHAT_TEXTS[0], None)
    assert new_memory.recall.index_pending() == 3
    assert new_memory.recall.count_unindexed() == new_memory.recall.index_pending() == 0
    assert get_top_hit(new_memory, "my dog") == (CHAT_TEXTS[0], 1)
    assert llm.requests[-1].path.endswith("/v1/embeddings")
    assert llm.requests[-1].headers["authorization"] == "Bearer key"


@pytest.mark.parametrize(
    "failure",
    [build_error_reply(500), Reply(body={"data": []}), Reply(body=b"<html>"), Reply(drop_connection=True)],
)
def test_recall_falls_back_to_keywords_while_endpoint_fails(
    open_memory, serve_embeddings, llm, failure, monkeypatch
):
    monkeypatch.setattr(embedding, "RETRY_SECONDS", 0)
    memory = open_memory(embedding=serve_embeddings(384))
    add_user_messages(memory, CHAT_TEXTS[:2])
    memory.recall.index_pending()
    llm.respond = lambda _: failure
    add_user_messages(memory, CHAT_TEXTS[2:])
    assert get_top_hit(memory, "beagle") == (CHAT_TEXTS[0], None)
    assert memory.recall.index_pending() == 0
    assert "endpoint failed" in memory.recall.get_embedder_status()
    serve_embeddings(384)
    assert memory.recall.index_pending() == 1
    assert get_top_hit(memory, "my car") == (CHAT_TEXTS[2], 1)


def test_text_rejected_by_endpoint_does_not_block_others(open_memory, serve_embeddings, llm):
    memory = open_memory(embedding=serve_embeddings(384))
    build_reply = llm.respond
    llm.respond = lambda request: (
        build_error_reply(400) if CHAT_TEXTS[1] in request.body["input"] else build_reply(request)
    )
    add_user_messages(memory, CHAT_TEXTS)
    assert memory.recall.index_pending() == 3
    assert get_top_hit(memory, "my dog") == (CHAT_TEXTS[0], 1)
    assert get_top_hit(memory, "nurse")[0] == CHAT_TEXTS[1]


def test_recall_falls_back_to_keywords_without_model(open_memory, tmp_path):
    memory = open_memory(embedding={"model": str(tmp_path)})
    add_user_messages(memory, CHAT_TEXTS)
    fact = memory.editor.add_fact("default", "The user keeps bees")
    with pytest.raises(UnavailableError, match="Cannot load the embedder"):
        memory.recall.load_embedder()
    assert get_top_hit(memory, "nurses") == (CHAT_TEXTS[1], None)
    assert memory.recall.search("default", "astronomy") == []
    assert "keywords" in memory.recall.get_embedder_status()
    assert memory.recall.find_similar_facts("default", ["The user keeps bees", "tea"], 3) == [
        [(fact.id, 1)],
        [],
    ]


def test_message_edited_during_embedding_is_embedded_again(memory, embedder, monkeypatch):
    (message_id,), embed = add_user_messages(memory, CHAT_TEXTS[:1]), embedder.embed

    def embed_during_an_edit(texts):
        with get_database(memory).write("default") as tx:
            messages.edit_messages(tx, {message_id: Message("user", CHAT_TEXTS[2])})
        return embed(texts)

    monkeypatch.setattr(embedder, "embed", embed_during_an_edit)
    memory.recall.index_pending()
    assert memory.recall.count_unindexed() == 1


def test_languages_select_stemmer_and_embedder(open_memory):
    memory = open_memory(languages=["de", "en"])
    add_user_messages(memory, ["Wir haben zwei Häuser gekauft", "I was running"])
    assert get_top_hit(memory, "das Haus")[0] == "Wir haben zwei Häuser gekauft"
    assert get_top_hit(memory, "runs")[0] == "I was running"
    assert get_embedding_settings(["en"]) == {}
    assert "multilingual" in get_embedding_settings(["en", "de"])["model"]
    with pytest.raises(InvalidInputError, match="'xx' is not one of"):
        Lexicon(["xx"])


@pytest.mark.parametrize("language_code", LANGUAGES)
def test_every_language_supports_terms_and_dates(language_code):
    assert len(get_date_vocabulary(language_code).get_list("months")) in (0, 12)
    assert len(Lexicon([language_code]).extract_terms("Zebra 42")) == 2
    assert PeriodParser([language_code]).find_period("2024-03-05", datetime.now(UTC), 2e9)[0]


@pytest.mark.parametrize(
    ("language_code", "text", "start", "end"),
    [
        ("en", "last week", "2024-06-03", "2024-06-10"),
        ("en", "Yesterday's lunch", "2024-06-11", "2024-06-12"),
        ("en", "last Friday", "2024-06-07", "2024-06-08"),
        ("en", "two months ago", "2024-04-01", "2024-05-01"),
        ("en", "in March", "2024-03-01", "2024-04-01"),
        ("en", "in October", "2023-10-01", "2023-11-01"),
        ("en", "the 3rd of May, 2022", "2022-05-03", "2022-05-04"),
        ("en", "on 21.01.2024", "2024-01-21", "2024-01-22"),
        ("en", "during 2021", "2021-01-01", "2022-01-01"),
        ("en", "May I pay $2000 to June?", None, None),
        ("de", "letzte Woche", "2024-06-03", "2024-06-10"),
        ("de", "am 3. März", "2024-03-03", "2024-03-04"),
        ("de", "im April", "2024-04-01", "2024-05-01"),
        ("ru", "в марте", "2024-03-01", "2024-04-01"),
        ("zh", "我3月去了哪里", "2024-03-01", "2024-04-01"),
    ],
)
def test_date_expressions_are_parsed_to_periods(language_code, text, start, end):
    now = datetime(2024, 6, 12, 15, tzinfo=UTC)
    period, _ = PeriodParser([language_code]).find_period(text, now, now.timestamp())
    days = (
        [f"{datetime.fromtimestamp(timestamp, UTC):%F}" for timestamp in (period.start, period.end)]
        if period
        else [None] * 2
    )
    assert days == [start, end]
