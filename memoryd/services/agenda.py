"""The agenda of a space, for the API, the CLI and the web UI."""

from datetime import date, datetime, timedelta

from pydantic import BaseModel, Field

from memoryd.context.agenda import Agenda, AgendaEntry
from memoryd.context.clock import read_clock
from memoryd.core.audience import Viewpoint
from memoryd.core.config import Settings
from memoryd.core.dates.ranges import DateRange
from memoryd.core.types import DatePrecision, Recurrence
from memoryd.recall.engine import Recall
from memoryd.store.database import Database
from memoryd.store.system import spaces

DEFAULT_AGENDA_DAYS = 14


class AgendaItem(BaseModel):
    id: int = Field(description="The fact's id.")
    space: str
    text: str
    when: str = Field(description="The other date fields as one label.")
    day: date = Field(description="The first day, if the precision is a week or a month.")
    precision: DatePrecision
    time: str | None = Field(description="HH:MM, in the speaker's time zone.")
    recurrence: Recurrence | None


class AgendaView(BaseModel):
    today: date
    upcoming: list[AgendaItem]
    past: list[AgendaItem] = Field(description="Plans of the last few days. Their outcome is unknown.")


def _to_item(entry: AgendaEntry) -> AgendaItem:
    fact, schedule = entry.fact, entry.schedule
    return AgendaItem(
        id=fact.id,
        space=fact.space,
        text=fact.text,
        when=entry.label,
        day=entry.days.first,
        precision=schedule.precision,
        time=f"{schedule.time_of_day:%H:%M}" if schedule.time_of_day else None,
        recurrence=schedule.recurrence,
    )


class AgendaService:
    def __init__(self, db: Database, settings: Settings, recall: Recall) -> None:
        self._db, self._settings, self._recall = db, settings, recall

    def get_agenda(
        self, space: str, day_count: int = DEFAULT_AGENDA_DAYS, now: datetime | None = None
    ) -> AgendaView:
        """Return the agenda of `space` and the spaces that it reads, from today for `day_count` more days."""
        settings = self._settings
        today = read_clock(self._db, self._recall, settings, space, now).today
        with self._db.read() as session:
            names = [space, *spaces.get_space(session, space).reads]
            agenda = Agenda.merge_agendas(
                [Agenda.load_for_space(session, name, Viewpoint(space), settings) for name in names]
            )
        upcoming = agenda.list_upcoming(DateRange(today, today + timedelta(day_count)))
        return AgendaView(
            today=today,
            upcoming=list(map(_to_item, upcoming)),
            past=list(map(_to_item, agenda.list_follow_ups(today))),
        )
