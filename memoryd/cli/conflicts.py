"""The `conflicts` and `settle` commands."""

from typing import Annotated

import typer

from memoryd.cli.client import call_api
from memoryd.cli.facts import print_facts
from memoryd.cli.output import JsonOption, SpaceOption, print_empty_result, print_json, print_line


def list_conflicts(space: SpaceOption = None, as_json: JsonOption = False) -> None:
    """List the pairs of facts that may contradict each other."""
    response = call_api("GET", "/v1/conflicts", params={"space": space})
    if as_json:
        print_json(response)
    elif response["conflicts"]:
        for conflict in response["conflicts"]:
            print_facts([conflict["earlier"], conflict["later"]], include_status=False)
            print_line()
        print_line("`memoryd settle ID OTHER` keeps the fact ID and retires OTHER. Add --both if both hold.")
    else:
        print_empty_result("No conflicts", space)


def settle_conflict(
    keep_id: Annotated[int, typer.Argument(metavar="ID", help="The fact to keep.")],
    other_id: Annotated[int, typer.Argument(metavar="OTHER", help="The fact to retire.")],
    space: SpaceOption = None,
    keep_both: Annotated[bool, typer.Option("--both", help="Keep both facts.")] = False,
) -> None:
    """Decide between two facts that may contradict each other."""
    body = {"space": space, "other_id": other_id, "keep_both": keep_both}
    call_api("POST", f"/v1/memos/{keep_id}/settle", body)
    print_line("Kept both." if keep_both else f"Retired {other_id}. `memoryd revive {other_id}` restores it.")
