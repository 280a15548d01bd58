"""LLM token usage, per day and job."""

from collections.abc import Sequence
from datetime import date

from sqlmodel import Session, func, select

from memoryd.store.database import build_upsert
from memoryd.store.tables import Usage, get_table


def record_usage(session: Session, day: date, job: str, prompt_tokens: int, completion_tokens: int) -> None:
    increments = {"calls": 1, "prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    insert = build_upsert(session, Usage).values(day=day.isoformat(), job=job, **increments)
    updated_totals = {name: get_table(Usage).c[name] + amount for name, amount in increments.items()}
    session.connection().execute(
        insert.on_conflict_do_update(index_elements=["day", "job"], set_=updated_totals)
    )


def list_usage_since(session: Session, day: date) -> Sequence[Usage]:
    return session.exec(
        select(Usage).where(Usage.day >= day.isoformat()).order_by(Usage.day, Usage.job)
    ).all()


def count_tokens_on_day(session: Session, day: date) -> int:
    rows = session.exec(select(Usage).where(Usage.day == day.isoformat()))
    return sum(row.prompt_tokens + row.completion_tokens for row in rows)


def get_usage_totals(session: Session) -> dict[str, tuple[int, int]]:
    """Map each job to its all-time (prompt, completion) token counts."""
    query = select(Usage.job, func.sum(Usage.prompt_tokens), func.sum(Usage.completion_tokens)).group_by(
        Usage.job
    )
    return {job: (int(prompt), int(completion)) for job, prompt, completion in session.exec(query)}
