"""When the loop next has to do something. Every method is told the time, so none of them waits."""

from math import inf

from tenacity import RetryCallState, Retrying, wait_exponential

TICK = 0.2  # how often drift is looked for
CONFIG_POLL = 2
_BACK_OFF = Retrying(wait=wait_exponential(multiplier=0.25, max=8))


class Schedule:
    def __init__(self, min_sync_period: float, sync_period: float) -> None:
        self._min_period, self._period = min_sync_period, sync_period
        self._wanted = False  # there is something to sync
        self._failing = False  # the last sync failed as a whole
        self._not_before = self._tend_at = self._config_at = 0.0
        self._refresh_at = self._retry_at = inf
        self._attempts = RetryCallState(_BACK_OFF, None, (), {})

    def wake_at(self, *, can_sync: bool) -> float:
        return min(self._tend_at, self._not_before) if self._wanted and can_sync else self._tend_at

    def take_tend(self, now: float) -> bool:
        """True once for each tick."""
        if due := now >= self._tend_at:
            self._tend_at = now + TICK
        return due

    def take_config_check(self, now: float) -> bool:
        if due := now >= self._config_at:
            self._config_at = now + CONFIG_POLL
        return due

    def sync_due(self, now: float) -> bool:
        self._wanted = self._wanted or now >= min(self._retry_at, self._refresh_at)
        return self._wanted and now >= self._not_before

    def retry_due(self, now: float) -> bool:
        """Whether a sync that begins now should try the refused frontends again."""
        return now >= self._retry_at

    def changed(self) -> None:
        self._wanted = True

    def drifted(self) -> None:
        """A repair does not wait for the minimum sync period, but it does for a back-off."""
        self._wanted = True
        if not self._failing:
            self._not_before = 0.0

    def failed(self, now: float) -> None:
        self._failing, self._not_before = True, now + self._pause()

    def synced(self, began: float, *, unfinished: bool) -> None:
        """What the back end deferred follows at once."""
        self._failing, self._wanted = False, unfinished
        self._not_before = began if unfinished else began + self._min_period
        self._refresh_at = began + self._period

    def refused(self, now: float) -> None:
        self._retry_at = now + self._pause()

    def nothing_refused(self) -> None:
        self._retry_at, self._attempts.attempt_number = inf, 1

    def _pause(self) -> float:
        pause = _BACK_OFF.wait(self._attempts)
        self._attempts.prepare_for_next_attempt()
        return pause
