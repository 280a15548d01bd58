"""Detection of proper names by capitalization."""

import regex

from memoryd.core.text import fold_characters
from memoryd.learn.builtin.language import LanguageCues

_CAPITALISED = r"\p{Lu}[\p{L}\d]+(?:-\p{Lu}\p{L}+)?"
_CAPITALIZED_SEQUENCE = regex.compile(
    rf"(?<![\w'’/@#.-]){_CAPITALISED}(?: (?:of (?:the )?)?{_CAPITALISED}){{0,3}}(?![\w/@]|['’]t)"
)
_APPOSITION = regex.compile(r"^(?:, | \()(?:the|an?|my|our|who) [^,()]{1,40}[,)]")
_NON_NAME_SUFFIXES = ("ing", "ly", "ed", "tion", "ness", "ment", "ies", "ous", "ful")


def can_be_name(word: str, language: LanguageCues) -> bool:
    normalized_word = fold_characters(word)
    return normalized_word not in language.non_name_words and (len(word) > 2 or word[-1].isdigit())


def find_proper_names(sentence: str, language: LanguageCues) -> list[str]:
    """Return the proper names in `sentence`.

    Its first word is always capitalized, so alone it counts only if a verb follows.
    """
    if sentence.isupper() or language.cues.get("capital_nouns"):
        return []
    names = []
    for match in _CAPITALIZED_SEQUENCE.finditer(sentence):
        parts = match[0].split()
        starts_sentence = not any(char.isalpha() for char in sentence[: match.start()].rpartition(":")[2])
        while parts and (
            fold_characters(parts[0]) in language.stop_words
            or (starts_sentence and fold_characters(parts[0]).endswith(_NON_NAME_SUFFIXES))
        ):
            del parts[0]
            starts_sentence = False
        while parts and fold_characters(parts[-1]) in language.stop_words:
            del parts[-1]
        following_text = _APPOSITION.sub("", sentence[match.end() :]).lstrip(" '’")
        if starts_sentence and len(parts) == 1 and not language.has_cue("verb", following_text):
            continue
        is_uppercase = all(part.isupper() and part.isalpha() for part in parts)
        is_distinctive = any(can_be_name(part, language) for part in parts) or (
            len(parts) > 1 and not starts_sentence
        )
        if is_distinctive and not is_uppercase:
            names.append(" ".join(parts))
    return names
