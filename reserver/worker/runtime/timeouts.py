"""The timeouts that follow from the settings."""

import dataclasses
from typing import Self

from reserver.conf import Settings

_LONGEST_BACK_OFF_MS = 30_000


@dataclasses.dataclass(frozen=True)
class Timeouts:
    ttl_ms: int
    lease_ms: int
    confirm_ms: int
    live_ms: int
    archive_ms: int
    grace_ms: int
    starve_ms: int | None  # None for never
    maintenance_lead_ms: int
    # How long one order may go unanswered before it is sent again, and counts as stuck.
    order_seconds: float
    # Until a host without a report is silent. None where hosts are simulated in this process.
    down_ms: int | None
    # Until a report is overdue, and its hosts are the last to be chosen.
    late_ms: int

    @classmethod
    def of(cls, settings: Settings, never_silent: bool = False) -> Self:
        return cls(
            ttl_ms=ms(settings.ttl),
            lease_ms=ms(settings.lease),
            confirm_ms=ms(settings.confirm_timeout),
            live_ms=ms(settings.live_timeout),
            archive_ms=ms(settings.archive_after),
            grace_ms=ms(settings.grace),
            starve_ms=ms(settings.starve_after) if settings.starve_after else None,
            maintenance_lead_ms=ms(settings.maintenance_lead),
            order_seconds=min(
                15, max(settings.confirm_timeout / 4, min(1, settings.confirm_timeout))
            ),
            down_ms=None if never_silent else ms(settings.service_down_time),
            late_ms=ms(max(2.5 * settings.report_interval, settings.report_interval + 3)),
        )

    @property
    def renew_seconds(self) -> float:
        """How often a flow that waits looks at its lease."""
        return self.lease_ms / 1000 / 3

    def heard_since(self, now: int) -> int:
        """A host whose last report is older than this is silent."""
        return now - self.down_ms if self.down_ms else 0

    def hold_ms(self, ttl: float | None) -> int:
        return ms(ttl) if ttl else self.ttl_ms

    def lease_under_load_ms(self, write_ms: int) -> int:
        """It is longer while writes are slow, or daemons would keep taking each other's work."""
        return min(4 * self.lease_ms, max(self.lease_ms, 4 * write_ms))

    def back_off_ms(self, resends: int) -> int:
        return min(250 << min(resends, 10), _LONGEST_BACK_OFF_MS, self.confirm_ms)


def ms(seconds: float) -> int:
    return max(1, round(seconds * 1000))
