"""Shortens a recalled message to the sentences that matter, and adds what it needs to be understood alone."""

import re
from collections.abc import Sequence
from functools import lru_cache

from memoryd.context.blocks import redact_with_cache
from memoryd.context.tokens import MAX_CACHED_CHARS
from memoryd.core.sentences import SENTENCE_BOUNDARY
from memoryd.core.text import collapse_whitespace, split_by_tokens, truncate_text
from memoryd.recall.index.statements import Sentence, StatementParser, get_statement_parser, split_sentences
from memoryd.recall.index.terms import Lexicon, tokenize_text

_SECTION_TOKENS = 1000  # of a longer message, only the section that best matches the query is parsed
_SENTENCE_TOKENS = 90
_REFERENT_CHARS = 110
_MAX_RETRACTIONS = 2  # after one sentence
# A reply with no more topic terms than this is shown with the question that it answers.
_SHORT_REPLY_TERMS = 3
_ORDINALS = ("first", "second", "third", "fourth", "fifth")
# "Number 2" and "the first one" also rank things, so they count only in the wording of a choice.
_OPTION_REFERENCE = re.compile(
    r"(?:\boption|(?:^|[.,!] |\b(?:with|for|take|pick|choose|like|prefer|try|do|not) )(?:number|no\.))"
    rf" #?([1-9])\b|\bthe ({'|'.join(_ORDINALS)}) (?:option|one(?! (?:to|who|in)\b))\b",
    re.IGNORECASE | re.ASCII,
)
_OPTION_END = rf"{SENTENCE_BOUNDARY}|;\s|,? (?:or )?\d[.):]\s|$"


@lru_cache(2048)
def _parse_cached(parser: StatementParser, text: str, speaker_terms: frozenset[int]) -> list[Sentence]:
    return parser.parse_sentences(text, speaker_terms)


class Excerpter:
    def __init__(
        self,
        lexicon: Lexicon,
        query_terms: frozenset[int],
        speaker_terms: frozenset[int],
    ) -> None:
        self._parser, self._lexicon = get_statement_parser(lexicon), lexicon
        self._query_terms, self._speaker_terms = query_terms, speaker_terms

    def parse_sentences(self, text: str) -> list[Sentence]:
        # Secrets are redacted first, since a cut could separate one from the label that identifies it.
        text = redact_with_cache(text)
        if len(text) > MAX_CACHED_CHARS:
            text = self._select_piece(text, _SECTION_TOKENS)
        return _parse_cached(self._parser, text, self._speaker_terms)

    def get_topic_terms(self, text: str) -> frozenset[int]:
        return self._parser.get_topic_terms(tokenize_text(text), self._speaker_terms)

    def make_excerpt(self, sentences: Sequence[Sentence], max_chars: int) -> str:
        """Return the best of `sentences` in order: always one, and more up to `max_chars` in all."""
        overlaps = [len(sentence.topic_terms & self._query_terms) for sentence in sentences]

        def get_priority(index: int) -> tuple[bool, float]:
            sentence = sentences[index]
            information = min(len(sentence.topic_terms), 8) / 4 + sentence.is_first_person
            return sentence.is_statement, 2 * overlaps[index] + information

        selected: dict[int, str] = {}
        for index in sorted(range(len(sentences)), key=get_priority, reverse=True):
            sentence = sentences[index]
            is_informative = overlaps[index] or len(sentence.topic_terms) + sentence.is_first_person > 1
            if selected and not (
                sentence.is_statement
                and is_informative
                and len(sentence.text) < max_chars
                and sentence.text not in selected.values()
            ):
                continue
            passage = {
                other: self._select_piece(sentences[other].text, _SENTENCE_TOKENS)
                for other in self._get_passage(sentences, index, with_antecedent=not selected)
                if other not in selected
            }
            passage_chars = sum(len(text) + 1 for text in passage.values())
            if not selected or passage_chars <= max_chars:
                selected |= passage
                max_chars -= passage_chars
        parts: list[str] = []
        for index in sorted(selected):
            parts += ["…", selected[index]] if parts and index - 1 not in selected else [selected[index]]
        return collapse_whitespace(" ".join(parts))

    def _get_passage(self, sentences: Sequence[Sentence], index: int, with_antecedent: bool) -> range:
        """Return `index` with the indexes of the sentences without which that sentence would mislead."""
        start, end = index, index + 1
        if with_antecedent and index and sentences[index].starts_with_pronoun:
            start -= sentences[index - 1].is_statement
        for sentence in sentences[end : end + _MAX_RETRACTIONS]:
            if not self._parser.is_retraction(sentence.text):
                break
            end += 1
        return range(start, end)

    def _select_piece(self, text: str, max_tokens: int) -> str:
        """Return `text` if it fits in `max_tokens`, else its piece with the most query terms."""
        if len(text) <= max_tokens or len(parts := list(split_by_tokens(text, max_tokens))) <= 1:
            return text
        overlaps = [len(self._query_terms.intersection(self._lexicon.extract_terms(part))) for part in parts]
        index = overlaps.index(max(overlaps))
        return "…" * (index > 0) + parts[index].strip() + "…" * (index < len(parts) - 1)


def depends_on_previous(sentences: Sequence[Sentence]) -> bool:
    """Return whether a message may need the one before it to be understood."""
    statements = [sentence for sentence in sentences if sentence.is_statement]
    return (
        sum(len(statement.topic_terms) for statement in statements) <= _SHORT_REPLY_TERMS
        or statements[0].starts_with_pronoun
        or any(_OPTION_REFERENCE.search(sentence.text) for sentence in sentences)
    )


def add_referent(excerpt: str, previous_text: str) -> str:
    """Return `excerpt` with the option of `previous_text` that it picks, or the question that it answers."""
    previous_text = redact_with_cache(previous_text)
    if _OPTION_REFERENCE.search(excerpt):
        return _OPTION_REFERENCE.sub(lambda reference: _add_option(reference, previous_text), excerpt)
    questions = [s for s in split_sentences(previous_text[-MAX_CACHED_CHARS:])[-2:] if s[-1] in "?？"]
    if questions and len(questions[-1]) <= _REFERENT_CHARS:
        return f'(asked "{collapse_whitespace(questions[-1])}") {excerpt}'
    return excerpt


def _add_option(reference: re.Match[str], previous_text: str) -> str:
    """Return `reference` with its option, unless `previous_text` has none or several with that number."""
    number = reference[1] or _ORDINALS.index(reference[2].lower()) + 1
    options = re.findall(rf"(?<![\w.]){number}[.):]\s++(.{{3,400}}?)(?:{_OPTION_END})", previous_text)
    if len(options) != 1:
        return reference[0]
    option = collapse_whitespace(options[0].replace("*", "")).rstrip(".")
    return f'{reference[0]} ["{truncate_text(option, _REFERENT_CHARS)}"]'
