"""How much of what an ordinary chat turn needs is in its prompt. docs/benchmarks.md gives the method."""

import argparse
import json
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from platformdirs import user_cache_path

from bench.corpus import CachingEmbedder, add_messages, embed_all, load_real_embedder, open_memory
from bench.fitting import fit_logistic, fit_softmax
from bench.report import print_table
from memoryd.context.assembler import PromptRequest
from memoryd.core.text import CHARS_PER_TOKEN
from memoryd.core.types import Message
from memoryd.llm.embedders import Embedder
from memoryd.memory import Memory
from memoryd.recall.index.space_index import MESSAGE_KIND
from memoryd.recall.search.signals import SIGNALS
from memoryd.recall.search.turn_ranking import NEED_WEIGHTS, TURN_WEIGHTS, UNFITTED_SIGNALS

_BASELINE_TOKENS = 1000
_SHORTLIST_SIZE = 200
_FITTED_SIGNALS = [name for name in TURN_WEIGHTS if name not in UNFITTED_SIGNALS]


@dataclass(frozen=True)
class LabelledTurn:
    space: str
    category: str
    text: str
    history: list[dict[str, str]]
    evidence_ids: frozenset[int]  # of `message` rows


@dataclass(frozen=True)
class TurnResult:
    carried_ids: set[int]
    tokens: float
    turn_tokens: float
    turn_block: str = ""


def fetch_rows(memory: Memory, query: str) -> list[tuple]:
    with closing(sqlite3.connect(memory.home.database_path)) as connection:
        return connection.execute(query).fetchall()


def store_turn_sets(memory: Memory, paths: Iterable[Path]) -> list[LabelledTurn]:
    """Store and extract the messages of each file in `paths` that is not stored yet. Return all turns."""
    turn_sets = [json.loads(path.read_text("utf-8")) for path in paths]
    stored_spaces = {space for (space,) in fetch_rows(memory, "SELECT DISTINCT space FROM message")}
    for turn_set in turn_sets:
        if turn_set["name"] not in stored_spaces:
            messages = [
                Message(
                    m["role"], m["content"], m.get("name"), datetime.fromisoformat(m["created_at"]), m["id"]
                )
                for m in turn_set["messages"]
            ]
            add_messages(memory, turn_set["name"], messages)
            embed_all(memory)
            memory.consolidation.compact_spaces([turn_set["name"]])
    embed_all(memory)
    ids = {
        (space, label): id_
        for space, label, id_ in fetch_rows(memory, "SELECT space, external_id, id FROM message")
    }
    return [
        LabelledTurn(
            turn_set["name"],
            turn["category"],
            turn["query"],
            turn.get("history", []),
            frozenset(ids[turn_set["name"], label] for label in turn["evidence"]),
        )
        for turn_set in turn_sets
        for turn in turn_set["turns"]
    ]


def create_prompt_runner(memory: Memory) -> Callable[[LabelledTurn], TurnResult]:
    """Return a function that assembles a turn's blocks and lists the messages that they carry."""
    source_ids = defaultdict(set)
    for memo_id, turn_id in fetch_rows(
        memory,
        """SELECT memo.id, turn_id FROM memo JOIN evidence ON memo_id = memo.id WHERE kind = 'fact'
        UNION SELECT successor_id, turn_id FROM memo JOIN evidence ON memo_id = memo.id
        WHERE kind = 'fact' AND status = 'merged'""",
    ):
        source_ids[memo_id].add(turn_id)
    for line_id, fact_id in fetch_rows(memory, "SELECT other_id, memo_id FROM link WHERE relation = 'cited'"):
        source_ids[line_id] |= source_ids[fact_id]

    def run_turn(turn: LabelledTurn) -> TurnResult:
        messages = [*turn.history, {"role": "user", "content": turn.text}]
        prompt = memory.context.assemble_prompt(PromptRequest(turn.space, messages, blocks_only=True))
        carried_ids = set().union(
            *({item.id} if item.kind == "message" else source_ids[item.id] for item in prompt.injected)
        )
        stable_tokens, turn_tokens = (
            len(b) / CHARS_PER_TOKEN for b in (prompt.stable_block, prompt.turn_block)
        )
        return TurnResult(carried_ids, stable_tokens + turn_tokens, turn_tokens, prompt.turn_block)

    return run_turn


def create_baseline_runner(memory: Memory, embedder: Embedder) -> Callable[[LabelledTurn], TurnResult]:
    """Return a function that fills the budget with the whole, dated messages nearest to a turn by cosine."""
    rows_by_space = defaultdict(list)
    for space, *row in fetch_rows(memory, "SELECT space, id, coalesce(name, role), content FROM message"):
        rows_by_space[space].append(row)
    vectors = {space: embedder.embed([row[2] for row in rows]) for space, rows in rows_by_space.items()}

    def run_turn(turn: LabelledTurn) -> TurnResult:
        carried_ids, tokens = set(), 0.0
        for index in np.argsort(-vectors[turn.space] @ embedder.embed([turn.text])[0]):
            message_id, speaker, text = rows_by_space[turn.space][index]
            line_tokens = len(f"- [2000-01-01] {speaker}: {text}\n") / CHARS_PER_TOKEN
            if tokens + line_tokens <= _BASELINE_TOKENS:
                carried_ids.add(message_id)
                tokens += line_tokens
        return TurnResult(carried_ids, tokens, tokens)

    return run_turn


class WeightFitter:
    """Fits TURN_WEIGHTS and NEED_WEIGHTS to any subset of `turns`."""

    def __init__(self, memory: Memory, turns: Sequence[LabelledTurn]) -> None:
        self._ranking_cases, self._need_cases = [], []
        category_sizes = Counter(turn.category for turn in turns)
        signal_rows = [SIGNALS.index(name) for name in _FITTED_SIGNALS]
        for turn in turns:
            history = [message["content"] for message in turn.history]
            if not (selector := memory.recall.rank_turn(turn.space, turn.text, history)):
                continue
            features = selector.get_need_features(selector.load_candidates(_BASELINE_TOKENS, lambda _: False))
            self._need_cases.append(
                (turn.space, [features[name] for name in NEED_WEIGHTS], bool(turn.evidence_ids))
            )
            if turn.evidence_ids:
                ranking = selector.ranking
                columns = np.argsort(-ranking.scores)
                is_statement = (ranking.items["kind"] == MESSAGE_KIND) & (
                    ranking.items["statement_terms"] > 0
                )
                columns = columns[is_statement[columns]][:_SHORTLIST_SIZE]
                shares = np.isin(ranking.items["id"][columns], list(turn.evidence_ids)) / len(
                    turn.evidence_ids
                )
                shares *= (np.mean(list(category_sizes.values())) / category_sizes[turn.category]) ** 0.5
                self._ranking_cases.append(
                    (turn.space, ranking.signals[signal_rows][:, columns].astype(float), shares)
                )

    def fit_weights(self, excluded_space: str | None = None) -> tuple[dict[str, float], dict[str, float]]:
        turn_weights = fit_softmax([case for space, *case in self._ranking_cases if space != excluded_space])
        features, labels = zip(
            *(case for space, *case in self._need_cases if space != excluded_space), strict=True
        )
        need_weights = fit_logistic(np.array(features, float), np.array(labels, float))
        return dict(zip(_FITTED_SIGNALS, turn_weights, strict=True)), dict(
            zip(NEED_WEIGHTS, need_weights, strict=True)
        )


def run_held_out(
    fitter: WeightFitter, run_turn: Callable[[LabelledTurn], TurnResult], turns: Sequence[LabelledTurn]
) -> Iterator[TurnResult]:
    """Run each of `turns` with weights that were fitted without its conversation."""
    weights = {space: fitter.fit_weights(space) for space in {turn.space for turn in turns}}
    for turn in turns:
        turn_weights, need_weights = weights[turn.space]
        with patch.dict(TURN_WEIGHTS, turn_weights), patch.dict(NEED_WEIGHTS, need_weights):
            yield run_turn(turn)


def summarize_results(turns: Sequence[LabelledTurn], results: Iterable[TurnResult]) -> dict[str, str]:
    """Return each category's coverage, and mean tokens in both blocks and in the turn block."""
    rows = defaultdict(list)
    for turn, result in zip(turns, results, strict=True):
        coverage = len(turn.evidence_ids & result.carried_ids) / max(1, len(turn.evidence_ids))
        rows[turn.category].append((coverage, result.tokens, result.turn_tokens))
    return {name: "{:.3f} at {:.0f} ({:.0f})".format(*np.mean(rows[name], axis=0)) for name in sorted(rows)}


def main() -> None:
    parser = argparse.ArgumentParser("python -m bench.injection", description=__doc__)
    parser.add_argument("paths", type=Path, nargs="+", help="files of messages and labelled turns")
    parser.add_argument(
        "--home", type=Path, help="keep the memory here, or use one that an LLM has extracted"
    )
    parser.add_argument("--fit", action="store_true", help="fit the weights, with each conversation left out")
    parser.add_argument("--baseline", action="store_true", help="compare with the nearest messages")
    parser.add_argument("--blocks", type=Path, help="write each turn and its turn block to this file")
    args = parser.parse_args()
    embedder = CachingEmbedder(load_real_embedder(), user_cache_path("memoryd-bench"))
    with (
        TemporaryDirectory() as directory,
        closing(open_memory(args.home or Path(directory), embedder)) as memory,
    ):
        turns = store_turn_sets(memory, args.paths)
        run_turn = create_prompt_runner(memory)
        results = list(map(run_turn, turns))
        columns = {"As shipped": summarize_results(turns, results)}
        if args.blocks:
            args.blocks.write_text(
                "\n\n".join(
                    f"# {t.category}: {t.text}\n{r.turn_block}" for t, r in zip(turns, results, strict=True)
                ),
                "utf-8",
            )
        if args.fit:
            fitter = WeightFitter(memory, turns)
            columns["Each conversation left out"] = summarize_results(
                turns, run_held_out(fitter, run_turn, turns)
            )
            for shipped, fitted in zip((TURN_WEIGHTS, NEED_WEIGHTS), fitter.fit_weights(), strict=True):
                print_table(
                    ["Weight", "Shipped", "Fitted"], [[n, shipped[n], f"{fitted[n]:.1f}"] for n in fitted]
                )
        if args.baseline:
            columns["Nearest messages"] = summarize_results(
                turns, map(create_baseline_runner(memory, embedder), turns)
            )
    embedder.save_cache()
    rows = [
        [category, *(column[category] for column in columns.values())] for category in columns["As shipped"]
    ]
    print_table(["Coverage at tokens (turn block)", *columns], rows)


if __name__ == "__main__":
    main()
