from collections.abc import Iterator
from datetime import date, datetime, time, timedelta

from .errors import CronError, NeverFires
from .fields import KINDS, parse_field

TICK = timedelta(microseconds=1)
_ALIASES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
}


class Schedule:
    def __init__(self, expression: str) -> None:
        fields = _ALIASES.get(expression.strip(), expression).split()
        if len(fields) != 5:
            raise CronError(f"not five fields: {expression!r}")
        self._minutes, self._hours, self._days, self._months, self._weekdays = map(parse_field, fields, KINDS)
        self._either = fields[2] != "*" and fields[4] != "*"

    def _fires_on(self, day: date) -> bool:
        selected = day.day in self._days, day.isoweekday() % 7 in self._weekdays
        return day.month in self._months and (any(selected) if self._either else all(selected))

    def _times(self, start: datetime, end: datetime) -> Iterator[datetime]:
        for day in map(date.fromordinal, range(start.toordinal(), end.toordinal() + 1)):
            if self._fires_on(day):
                times = (datetime.combine(day, time(hour, minute)) for hour in self._hours for minute in self._minutes)
                yield from (when for when in times if start <= when < end)

    def matches(self, when: datetime) -> bool:
        return when.minute in self._minutes and when.hour in self._hours and self._fires_on(when)

    def next_after(self, when: datetime) -> datetime:
        for found in self._times(when + TICK, when + timedelta(days=9 * 366)):
            return found
        raise NeverFires("no match within nine years")

    def between(self, start: datetime, end: datetime) -> list[datetime]:
        return list(self._times(start, end))
