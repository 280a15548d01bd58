"""Search for contradictions that share no word, such as "has no pets" and "adopted a puppy".

Nearly all involve an exclusion: a statement that rules out a whole class of others. Exclusions are few, so
they are ranked among themselves, where many more similar facts cannot displace them.
"""

import re
from collections.abc import Sequence

from memoryd.learn.protocol import StoredFact

SEARCH_DEPTH = 60  # neighbors to request for `select_implicit_conflicts`
_MATCHES_PER_TEXT = 2
_MIN_SIMILARITY = 0.15
_EXCLUSION = re.compile(
    r"\b(?:no|not|never|none|only|cannot|without|avoids|hates|single|alone|unemployed|retired|childless|sober"
    r"|teetotal\w*|v[eé]g[aeé]\w+|non-\w+|afraid|allergic|kein\w*|nicht|nie|pas|jamais|aucune?|sans|nunca|não"
    r"|non|geen|niet|inte|не|нет)\b|n['’]t\b|没有|不|ない|ません|없|않",
    re.IGNORECASE,
)


def is_exclusion(text: str) -> bool:
    return bool(_EXCLUSION.search(text))


def select_implicit_conflicts(
    text: str, neighbors: Sequence[tuple[StoredFact, float]]
) -> list[tuple[StoredFact, float]]:
    """Return the first of `neighbors` that are exclusions, or that `text` may exclude if it is one."""
    is_text_exclusion = is_exclusion(text)
    return [
        (fact, cosine)
        for fact, cosine in neighbors
        if cosine >= _MIN_SIMILARITY and fact.text != text and is_exclusion(fact.text) != is_text_exclusion
    ][:_MATCHES_PER_TEXT]
