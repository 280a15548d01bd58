"""The `remember`, `edit`, `audience`, `pin`, `withdraw` and `revive` commands."""

from typing import Annotated, Literal

import typer

from memoryd.cli.client import call_api
from memoryd.cli.facts import print_facts
from memoryd.cli.output import SpaceOption, WithReplacedOption, print_line
from memoryd.core.audience import format_audience
from memoryd.core.errors import InvalidInputError
from memoryd.core.types import FactCategory

_CATEGORY_HELP = "A constraint or an instruction is in every prompt. A decision stays out of the profile."

_PRIVATE_HELP = "A private fact stays out of the profile and of the identity's other spaces."

MemoId = Annotated[int, typer.Argument(metavar="ID", help="Of a fact, lore entry or profile line.")]


def add_fact(
    text: str,
    space: SpaceOption = None,
    about: Annotated[str | None, typer.Option(metavar="NAME", help="Whom it is about, if not you.")] = None,
    story: Annotated[bool, typer.Option("--story", help="It holds in a story, not in real life.")] = False,
    pinned: Annotated[bool, typer.Option("--pin", help="Let nothing supersede it.")] = False,
    category: Annotated[FactCategory | None, typer.Option(help=_CATEGORY_HELP)] = None,
    private: Annotated[bool, typer.Option("--private", help=_PRIVATE_HELP)] = False,
    in_profile: Annotated[bool, typer.Option("--profile", help="Add it as a line of the profile.")] = False,
) -> None:
    """Add a fact in your own words."""
    body: dict[str, object] = {"space": space, "text": text}
    if not in_profile:
        body |= {"subject": about, "frame": "story" if story else "real", "pinned": pinned}
        memo = call_api("POST", "/v1/facts", body | {"category": category, "private": private})
    elif about or story or category or private:
        raise InvalidInputError(
            "--about, --story, --category and --private describe a fact, so --profile excludes them."
        )
    else:
        memo = call_api("POST", "/v1/profile", body)
    print_line(f"Remembered as {memo['id']}.")


def edit_memo(
    memo_id: MemoId,
    text: Annotated[str | None, typer.Argument(help="The new text.")] = None,
    space: SpaceOption = None,
    category: Annotated[Literal[FactCategory, "none"] | None, typer.Option(help=_CATEGORY_HELP)] = None,
    private: Annotated[bool | None, typer.Option("--private/--shared", help=_PRIVATE_HELP)] = None,
) -> None:
    """Reword a fact, lore entry or profile line, or set a fact's category. No job rewrites it afterwards."""
    if text is None and category is None and private is None:
        raise InvalidInputError("Give the new TEXT, --category, --private or --shared.")
    body = {"space": space, "text": text, "private": private}
    if category:
        body["category"] = None if category == "none" else category
    print_line(f"Saved as {call_api('PATCH', f'/v1/memos/{memo_id}', body)['id']}.")


def set_audience(
    memo_id: Annotated[int, typer.Argument(metavar="ID", help="Of a fact.")],
    names: Annotated[list[str] | None, typer.Argument(help="The characters who know it.")] = None,
    space: SpaceOption = None,
    everyone: Annotated[bool, typer.Option("--everyone", help="Every character knows it.")] = False,
    nobody: Annotated[bool, typer.Option("--nobody", help="No character knows it.")] = False,
) -> None:
    """Set which characters know a fact."""
    if bool(names) + everyone + nobody != 1:
        raise InvalidInputError("Give exactly one of NAMES, --everyone and --nobody.")
    body = {"space": space, "audience": None if everyone else names or []}
    print_line(f"Known to {format_audience(call_api('PATCH', f'/v1/memos/{memo_id}', body)['audience'])}.")


def pin_memo(
    memo_id: MemoId,
    space: SpaceOption = None,
    off: Annotated[bool, typer.Option("--off", help="Unpin.")] = False,
) -> None:
    """Pin a memo, so that it is never superseded and never expires."""
    call_api("PATCH", f"/v1/memos/{memo_id}", {"space": space, "pinned": not off})
    print_line("Unpinned." if off else "Pinned.")


def withdraw_memo(
    memo_id: MemoId, space: SpaceOption = None, with_replaced: WithReplacedOption = False
) -> None:
    """Retire a memo and keep it in the history. To erase it, use forget."""
    body = {"space": space, "with_replaced": with_replaced}
    revived_facts = call_api("POST", f"/v1/memos/{memo_id}/withdraw", body)["revived"]
    print_line("Withdrawn.")
    if revived_facts:
        print_line("\nThese facts that it had replaced are current again. To keep one out, withdraw it too:")
        print_facts(revived_facts, include_status=False)


def restore_memo(memo_id: MemoId, space: SpaceOption = None) -> None:
    """Make a retired memo current again."""
    call_api("POST", f"/v1/memos/{memo_id}/restore", {"space": space})
    print_line("It is current again.")
