"""The `query` command."""

import sys
from typing import Annotated, Any

import typer

from memoryd.cli.client import call_api, get_daemon_address, open_memory
from memoryd.cli.output import (
    JsonOption,
    NowOption,
    SpaceOption,
    escape_control_characters,
    print_empty_result,
    print_json,
    print_table,
)
from memoryd.core.text import collapse_whitespace, truncate_text
from memoryd.core.types import DEFAULT_SPACE

_MAX_TEXT_CHARS = 300
_MAX_INDEX_BATCHES = 6


def _index_in_process(space: str) -> None:
    """Embed a few batches of new items in `space` while the daemon is stopped. The rest are left to it."""
    recall = open_memory().recall
    for _ in range(_MAX_INDEX_BATCHES):
        if not recall.index_pending(space=space):
            break
    if recall.embedder is None:
        print(escape_control_characters(recall.get_embedder_status()), file=sys.stderr)
    elif unindexed_count := recall.count_unindexed([space]):
        print(
            f"{unindexed_count:,} items are found by keywords only, until `memoryd run` embeds them.",
            file=sys.stderr,
        )


def _format_explanation(explain: dict[str, Any]) -> str:
    ranks = [
        f"{name} #{explain[f'{name}_rank'] or '-'} ({explain[name]:+.1f})" for name in ("keyword", "vector")
    ]
    boosts = [f"{name.replace('_', ' ')} {value:+.1f}" for name, value in explain["boosts"].items()]
    correction = [f"corrects message {explain['corrects']}"] if "corrects" in explain else []
    return ", ".join([*correction, *ranks, f"RRF {explain['rrf']:.4f}", *boosts])


def search_memory(
    text: Annotated[str, typer.Argument(help="A question, or any text.")],
    k: Annotated[int, typer.Option("-k", help="How many hits.")] = 5,
    kinds: Annotated[
        list[str] | None, typer.Option("--kind", help="fact, message, lore or summary. May be repeated.")
    ] = None,
    as_of: Annotated[str | None, typer.Option(metavar="DATE", help="Search what was known then.")] = None,
    since: Annotated[
        str | None, typer.Option(metavar="DATE", help="Only what was said from then on.")
    ] = None,
    until: Annotated[str | None, typer.Option(metavar="DATE", help="Only what was said up to then.")] = None,
    now: NowOption = None,
    relevant: Annotated[bool, typer.Option("--relevant", help="Only what could go into a prompt.")] = False,
    explain: Annotated[bool, typer.Option("--explain", help="Show each hit's ranks and boosts.")] = False,
    space: SpaceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Search facts, messages, lore and summaries."""
    if not get_daemon_address():
        _index_in_process(space or DEFAULT_SPACE)
    options = {"k": k, "kinds": kinds, "as_of": as_of, "relevant_only": relevant, "explain": explain}
    options |= {"since": since, "until": until, "now": now}
    response = call_api("POST", "/v1/recall", {"space": space, "query": text, **options})
    if as_json:
        return print_json(response)
    if not response["hits"]:
        return print_empty_result("Nothing found", space)
    rows = [
        (
            *(
                f"{hit['score']:.1f}",
                hit["kind"],
                hit["id"],
                hit["date"] or "",
                hit["subject"] or hit["role"],
            ),
            truncate_text(collapse_whitespace(hit["text"]), _MAX_TEXT_CHARS),
            *([_format_explanation(hit["explain"])] if explain else []),
        )
        for hit in response["hits"]
    ]
    return print_table(("Score", "Kind", "Id", "Said", "Who", "Text", "Why")[: len(rows[0])], rows)
