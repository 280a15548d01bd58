"""The sentence boundary pattern that excerpts and the built-in extractor share."""

_ABBREVIATIONS = [r"[DM]r", r"Mrs", r"St", r"[A-Z]", r"z", r"e\.g", r"i\.e", r"bzw", r"ca", r"vs"]
_GERMAN_MONTHS = "Januar|Februar|März|April|Mai|Juni|Juli|August|September|Oktober|November|Dezember"

# The whitespace after a sentence. The period of an abbreviation or of a date ("3. Mai") ends none.
SENTENCE_BOUNDARY = (
    r"(?<=[.!?…])"
    + "".join(rf"(?<!\b{abbreviation}\.)" for abbreviation in _ABBREVIATIONS)
    + rf"(?!(?<=\d\.) (?:{_GERMAN_MONTHS})\b)\s+|(?<=[。！？])|\n+"
)
