"""Extractive summarization: shortens text by selecting sentences."""

import heapq
import math
from collections import Counter
from collections.abc import Sequence

from memoryd.core.redaction import PLACEHOLDER
from memoryd.core.text import estimate_tokens, split_by_tokens
from memoryd.core.types import Role
from memoryd.learn.builtin.clauses import drop_hypotheticals, is_question
from memoryd.learn.builtin.language import detect_language
from memoryd.learn.builtin.quotes import Quote, build_quote, parse_quotes, render_quotes
from memoryd.learn.builtin.roleplay import SceneLine

_SUMMARY_TOKENS = 140
_MIN_SUMMARY_MESSAGES = 4
_MIN_STEMS = 3


def select_diverse_texts(
    texts: Sequence[str], stems: Sequence[frozenset[str]], weights: Sequence[float], token_budget: int
) -> list[int]:
    """Greedily select the `texts` with the highest weighted coverage of new `stems` within `token_budget`.

    Return their sorted indexes.
    """
    covered_stems: set[str] = set()

    def compute_gain(index: int) -> float:
        return weights[index] * (len(stems[index] - covered_stems) / max(1, len(stems[index]))) ** 2

    # Lazy greedy selection: gains only decrease, so only the top of the heap needs recomputing.
    queue = [(-compute_gain(index), -index) for index in range(len(texts))]
    heapq.heapify(queue)
    selected_indexes = []
    while queue and token_budget > 0:
        queued_priority, index = heapq.heappop(queue)
        index, token_cost = -index, estimate_tokens(texts[-index]) + 1
        if token_cost > token_budget or not compute_gain(index):
            continue
        if compute_gain(index) < -queued_priority:
            heapq.heappush(queue, (-compute_gain(index), -index))
            continue
        selected_indexes.append(index)
        covered_stems |= stems[index]
        token_budget -= token_cost
    return sorted(selected_indexes)


def _compute_centrality(stems: Sequence[frozenset[str]]) -> list[float]:
    """Score each set in `stems` by how frequent its stems are in all sets."""
    counts = Counter(stem for group in stems for stem in group)
    return [sum(math.log1p(counts[stem]) for stem in group) / math.sqrt(len(group) + 4) for group in stems]


def _render_best_quotes(
    quotes: Sequence[Quote], stems: Sequence[frozenset[str]], weights: Sequence[float], token_budget: int
) -> str:
    """Render the `quotes` with the highest weighted centrality that fit `token_budget`."""
    weights = [
        weight * centrality for weight, centrality in zip(weights, _compute_centrality(stems), strict=True)
    ]
    return render_quotes(
        quotes[index] for index in select_diverse_texts(list(map(str, quotes)), stems, weights, token_budget)
    )


def summarize_lines(lines: Sequence[SceneLine], fact_source_ids: set[int]) -> str:
    """Return the most informative sentences of `lines`. Messages in `fact_source_ids` have double weight."""
    candidates = [
        (line, sentence, stems)
        for line in lines
        if line.message.role == Role.USER or line.roleplay == "yes"
        for sentence in drop_hypotheticals(line.text, line.language)
        if PLACEHOLDER not in sentence and len(stems := line.language.extract_stems(sentence)) >= _MIN_STEMS
    ]
    if len(lines) < _MIN_SUMMARY_MESSAGES:
        return ""
    quotes = [
        build_quote(line.message.speaker, line.resolve_dates(sentence)) for line, sentence, _ in candidates
    ]
    weights = [
        (2 if line.message.id in fact_source_ids else 1) * (0.6 if is_question(s) else 1)
        for line, s, _ in candidates
    ]
    return _render_best_quotes(quotes, [stems for _, _, stems in candidates], weights, _SUMMARY_TOKENS)


def condense_texts(texts: Sequence[str], token_budget: int, languages: Sequence[str]) -> str:
    """Deduplicate `texts`, ordered oldest first.

    Over `token_budget`, select the most informative quotations, favoring newer ones.
    """
    quotes = list(dict.fromkeys(quote for text in texts for quote in parse_quotes(text)))
    if estimate_tokens(full_text := render_quotes(quotes)) <= token_budget:
        return full_text
    stems = [detect_language(quote.text, languages).extract_stems(quote.text) for quote in quotes]
    weights = [1 + index / len(quotes) for index in range(len(quotes))]
    return _render_best_quotes(quotes, stems, weights, token_budget) or next(
        split_by_tokens(full_text, token_budget)
    )
