"""Space queries. A space is created by its first write and changed with `SpaceTransaction.update_space`."""

from collections.abc import Sequence

import sqlalchemy as sa
from sqlmodel import Session, col, select

from memoryd.core.space_names import get_base_space
from memoryd.core.types import Role, TurnState
from memoryd.store.tables import Space, Turn

_RECENT_TURN_COUNT = 300
_INHERITED_PROMPT_PARTS = ("system", "scenario", "card", "char")  # `persona` and `user` describe one person


def get_space(session: Session, name: str) -> Space:
    """Return the space `name`, or an unsaved empty `Space` if it does not exist."""
    return session.get(Space, name, populate_existing=True) or Space(name=name)


def get_effective_space(session: Session, name: str) -> Space:
    """Return the space `name` for reading, with the frame, instructions and prompt of its base space."""
    space = get_space(session, name)
    if (base_name := get_base_space(name)) is None:
        return space
    base = get_space(session, base_name)
    prompt = {part: text for part, text in base.prompt.items() if part in _INHERITED_PROMPT_PARTS}
    frame = base.frame if space.frame == "auto" else space.frame
    instructions = space.instructions or base.instructions
    return Space.model_validate(
        space, update={"prompt": prompt | space.prompt, "frame": frame, "instructions": instructions}
    )


def list_inherited_spaces(session: Session, name: str) -> list[Space]:
    """Return the spaces whose authored lore `name` inherits: its base space and those that the base reads."""
    if (base_name := get_base_space(name)) is None or not (base := session.get(Space, base_name)):
        return []
    return [base, *(get_space(session, other) for other in base.reads)]


def list_spaces(session: Session) -> Sequence[Space]:
    return session.exec(select(Space).order_by(Space.name)).all()


def list_branch_names(session: Session, name: str) -> Sequence[str]:
    return session.exec(select(Space.name).where(Space.parent == name).order_by(Space.name)).all()


def get_recent_speakers(session: Session, space: str, chat: str) -> dict[str, Role]:
    """Map the name of each recent speaker in `chat` to their role."""
    recent_turns = (
        select(Turn.name, Turn.role)
        .where(Turn.space == space, Turn.chat == chat, Turn.state == TurnState.LIVE)
        .order_by(col(Turn.said_at).desc())
        .limit(_RECENT_TURN_COUNT)
        .subquery()
    )
    rows = session.connection().execute(sa.select(recent_turns).distinct())
    return {name: Role(role) for name, role in rows if name}


def get_sole_user_name(session: Session, space: str) -> str | None:
    """Return the user's name if all recent user messages in `space` have the same one, else None."""
    query = select(Turn.name).where(Turn.space == space, Turn.role == Role.USER, Turn.state == TurnState.LIVE)
    names = set(session.exec(query.order_by(col(Turn.revision).desc()).limit(_RECENT_TURN_COUNT)))
    return names.pop() if len(names) == 1 else None
