"""Recall quality: the share of labelled evidence found.

Also measures each signal's contribution and cross-validates the weights.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bench.corpus import Conversation, open_indexed_corpus
from bench.fitting import fit_softmax
from bench.report import print_table
from memoryd.recall.engine import Recall
from memoryd.recall.search.rank import WEIGHTS, Ranking
from memoryd.recall.search.signals import SIGNALS, ScoredCandidates

DEPTHS = (3, 10)
_ABLATIONS = {
    "keywords": ("words", "words_nearby", "words_in_sitting"),
    "vectors": ("meaning", "meaning_nearby", "meaning_in_sitting", "answers_question", "one_word_only"),
    "neighbours and session": (
        *("words_nearby", "meaning_nearby", "answers_question", "words_in_sitting", "meaning_in_sitting"),
    ),
    "the query's word vectors": ("meaning_nearby", "one_word_only"),
    "the speaker": ("speaker",),
    "dates and time words": ("date", "near_date", "tells_when"),
    "the message's form": ("first_person", "asks", "opens_sitting", "length"),
}


@dataclass(frozen=True)
class EvaluationCase:
    chat: Conversation
    candidates: ScoredCandidates
    evidence_share: np.ndarray  # each candidate's fraction of the question's evidence


def build_cases(recall: Recall, chats: Sequence[Conversation]) -> list[EvaluationCase]:
    # Message ids start at 1 and follow insertion order.
    ids = np.array([None, *(message.external_id for chat in chats for message in chat.messages)])
    result = []
    for chat in chats:
        for question in chat.questions:
            ranking = recall.rank_candidates(chat.name, question.query, ["message"])
            is_evidence = np.array([id_ in question.evidence for id_ in ids[ranking.items["id"]]])
            candidates = ScoredCandidates(
                ranking.items,
                ranking.signals,
                ranking.embedded,
                ranking.relevance,
                ranking.cue_indexes,
                ranking.source_columns,
                ranking.previous_ids,
            )
            result.append(EvaluationCase(chat, candidates, is_evidence / len(question.evidence)))
    return result


def fit_weights(
    training_cases: Sequence[EvaluationCase], excluded_signals: Iterable[str] = ()
) -> dict[str, float]:
    """Fit softmax weights by Newton's method, maximizing the likelihood that evidence ranks first.

    Signals in `excluded_signals` get weight 0.
    """
    signal_indexes = [
        index
        for index, name in enumerate(SIGNALS)
        if name not in excluded_signals and name in WEIGHTS and name != "memo"
    ]
    shortlists = [(case, np.argsort(-Ranking([case.candidates]).scores)[:200]) for case in training_cases]
    data = [
        (case.candidates.signals[signal_indexes][:, top].astype(float), case.evidence_share[top])
        for case, top in shortlists
    ]
    weights = fit_softmax(data)
    return dict.fromkeys(SIGNALS, 0.0) | {
        SIGNALS[index]: weight for index, weight in zip(signal_indexes, weights.tolist(), strict=True)
    }


def _format_row(title: str, shares: Iterable[tuple[Conversation, Sequence[float]]]) -> list[str]:
    by_dataset = defaultdict(list)
    for chat, share in shares:
        by_dataset[chat.dataset].append([sum(share[:depth]) for depth in DEPTHS])
    return [title, *(" / ".join(f"{m:.3f}" for m in np.mean(rows, axis=0)) for rows in by_dataset.values())]


def _evaluate_weights(
    title: str, test_cases: Sequence[EvaluationCase], weights: Callable[[EvaluationCase], Mapping[str, float]]
) -> list[str]:
    return _format_row(
        title,
        (
            (case.chat, case.evidence_share[Ranking([case.candidates], weights(case)).sort_positions(None)])
            for case in test_cases
        ),
    )


def evaluate_search(recall: Recall, chats: Sequence[Conversation], title: str, **options: bool) -> list[str]:
    """Run a full search for each question of `chats` and return a table row of evidence shares."""
    shares = []
    for chat in chats:
        for question in chat.questions:
            hits = recall.search(chat.name, question.query, kinds=["message"], **options)
            shares.append(
                (chat, [(h.sources[0] in question.evidence) / len(question.evidence) for h in hits])
            )
    return _format_row(title, shares)


def build_heading(chats: Sequence[Conversation]) -> list[str]:
    return ["Evidence in the top 3 / top 10", *dict.fromkeys(chat.dataset for chat in chats)]


def run_benchmark(chats: Sequence[Conversation], cache_directory: Path) -> None:
    with open_indexed_corpus(chats, cache_directory) as recall:
        rows = [evaluate_search(recall, chats, "As shipped")]
        all_cases = build_cases(recall, chats)

    def cross_validate(title: str, get_group: Callable[[Conversation], str]) -> list[str]:
        weights_by_group = {
            group: fit_weights([c for c in all_cases if get_group(c.chat) != group])
            for group in {get_group(chat) for chat in chats}
        }
        return _evaluate_weights(title, all_cases, lambda case: weights_by_group[get_group(case.chat)])

    rows.append(cross_validate("Weights fitted on the other conversations", lambda chat: chat.name))
    rows.append(cross_validate("Weights fitted on the other data sets", lambda chat: chat.dataset))
    for title, names in _ABLATIONS.items():
        ablated_weights = fit_weights(all_cases, names)
        rows.append(
            _evaluate_weights(f"Without {title}", all_cases, lambda _, weights=ablated_weights: weights)
        )
    baseline_weights = dict.fromkeys(SIGNALS, 0.0) | {"words": 1e-3, "meaning": 1e-3}
    rows.append(_evaluate_weights("RRF of the two lists alone", all_cases, lambda _: baseline_weights))
    print_table(build_heading(chats), rows)
    fitted_weights = fit_weights(all_cases)
    print_table(
        ["Weight", "Shipped", "Fitted"],
        [[name, WEIGHTS[name], f"{fitted_weights[name]:.2f}"] for name in WEIGHTS],
    )
