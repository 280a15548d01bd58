"""The zone of a message time that names none."""

from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo

from sqlmodel import Session

from memoryd.core.parsing import parse_time
from memoryd.store.system.state import NAIVE_UTC_UNTIL


@dataclass(frozen=True)
class NaiveTimeRule:
    """A naive time is in `zone`, unless it is no later than `utc_until`.

    Format 0001 read it as UTC. A message's time is part of its identity, so a row from then must keep its
    reading when it is edited, resent or scanned again.
    """

    zone: tzinfo
    utc_until: float | None

    @classmethod
    def load_rule(cls, session: Session) -> NaiveTimeRule:
        return cls(session.info["zone"], NAIVE_UTC_UNTIL.get_value(session))

    def select_zone(self, time_as_utc: datetime | None) -> tzinfo:
        is_old = time_as_utc and self.utc_until is not None and time_as_utc.timestamp() <= self.utc_until
        return UTC if is_old else self.zone

    def parse_time(self, value: object) -> datetime | None:
        return parse_time(value, self.zone if self.utc_until is None else self.select_zone(parse_time(value)))
