import pytest

from memoryd.recall.index.terms import Lexicon


@pytest.mark.parametrize(
    ("language_code", "phrase", "base_form"),
    [
        ("da", "af hundene", "hund"),
        ("de", "mit unseren Katzen", "Katze"),
        ("en", "with the cats", "cat"),
        ("es", "con los gatos", "gato"),
        ("fi", "ja talossa", "talo"),
        ("fr", "avec les avions", "avion"),
        ("hu", "és a házak", "ház"),
        ("it", "con i gatti", "gatto"),
        ("nl", "met de boeken", "boek"),
        ("no", "med hundene", "hund"),
        ("pt", "com os gatos", "gato"),
        ("ru", "с кошками", "кошка"),
        ("sv", "med hundarna", "hund"),
    ],
)
def test_stop_words_are_dropped_and_inflections_share_term(language_code, phrase, base_form):
    lexicon = Lexicon([language_code])
    [expected_term] = lexicon.extract_terms(base_form)
    assert lexicon.extract_terms(phrase) == [expected_term]
