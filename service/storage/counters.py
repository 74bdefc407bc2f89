"""Counters: of passers-by, which set the false match target, and of events, in commit order."""

import math
import time
from dataclasses import dataclass

import sqlalchemy as sa

from gaitdef.service.storage.schema import counter

DAY_SECONDS = 86_400
# Traffic is estimated as if one track had been seen in this many seconds before watching began. Otherwise a person in
# the first second would imply 86,400 a day.
_PRIOR_SECONDS = 600


@dataclass
class TrackCounters:
    """Jobs and cameras store these fields by name, in their `tally` column."""

    tracks: int = 0
    unusable_tracks: int = 0
    last_refusal: dict[str, str] | None = None  # the code and detail of the latest unusable track
    false_match_target: float | None = None
    expected_false_sightings: float = 0
    extrapolated: bool = False
    calibration_resolution: float = 0  # a target under this is extrapolated
    repeated_sightings: int = 0
    # A camera's tracks and seconds watched. Both decay by a factor of e in a day, which averages out a rush hour.
    recent_tracks: float = 0
    recent_seconds: float = 0

    @property
    def tracks_per_day(self) -> float:
        return DAY_SECONDS * (self.recent_tracks + 1) / (self.recent_seconds + _PRIOR_SECONDS)

    def add_seconds(self, seconds: float) -> None:
        decay = math.exp(-seconds / DAY_SECONDS)
        self.recent_tracks *= decay
        self.recent_seconds = decay * self.recent_seconds + (1 - decay) * DAY_SECONDS

    def compute_target(self, budget: float) -> float:
        """The false match target for a camera's next track, given a `budget` of false sightings a day."""
        return budget / self.tracks_per_day

    def add_track(self, target: float, *, extrapolated: bool) -> None:
        self.tracks += 1
        self.recent_tracks += 1
        self.false_match_target = target
        self.expected_false_sightings += target
        self.extrapolated |= extrapolated

    def add_unusable_track(self, code: str, detail: str) -> None:
        self.unusable_tracks += 1
        self.last_refusal = {"code": code, "detail": detail}


def allocate_number(db: sa.Connection, count: int = 1) -> int:
    """The first of the next `count` numbers. Other writers wait for the counter's row until this transaction ends.

    It is at least the time in milliseconds, so numbers keep rising after a backup is restored.
    """
    now = time.time_ns() // 10**6
    next_number = sa.case((counter.c.number < now, sa.literal(now, sa.BigInteger)), else_=counter.c.number + 1)
    statement = counter.update().values(number=next_number + (count - 1)).returning(counter.c.number)
    return int(db.execute(statement).scalar_one()) - (count - 1)


def get_latest_number(db: sa.Connection) -> int:
    """Every row with this number or a lower one has been committed."""
    return int(db.execute(sa.select(counter.c.number)).scalar_one())
