"""The `agenda` command."""

from typing import Annotated

import typer

from memoryd.cli.client import call_api
from memoryd.cli.output import JsonOption, NowOption, SpaceOption, print_empty_result, print_json, print_table


def show_agenda(
    space: SpaceOption = None,
    days: Annotated[int, typer.Option(min=0, help="How many days after today to include.")] = 14,
    now: NowOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show what is coming up, and plans whose day has just passed."""
    agenda = call_api("GET", "/v1/agenda", params={"space": space, "days": days, "now": now})
    rows = [
        *((item["id"], f"{item['when']} (past)", item["text"]) for item in reversed(agenda["past"])),
        *((item["id"], item["when"], item["text"]) for item in agenda["upcoming"]),
    ]
    if as_json:
        print_json(agenda)
    elif rows:
        print_table(("Id", "When", "Fact"), rows)
    else:
        print_empty_result("Nothing is coming up", space)
