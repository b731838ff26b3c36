import pytest

from kpx.daemon.schedule import CONFIG_POLL, TICK, Schedule


@pytest.fixture
def schedule():
    """Last synced at 100, with a minimum period of 1 s and a period of 30 s."""
    schedule = Schedule(1, 30)
    schedule.synced(100, unfinished=False)
    return schedule


def test_a_change_waits_only_for_the_minimum_period(schedule):
    assert not schedule.sync_due(102)
    schedule.changed()
    assert [schedule.sync_due(now) for now in (100.9, 101)] == [False, True]


def test_an_idle_loop_syncs_once_a_period(schedule):
    assert [schedule.sync_due(now) for now in (129.9, 130)] == [False, True]


def test_deferred_work_follows_at_once(schedule):
    schedule.take_tend(101)
    schedule.synced(101, unfinished=True)
    assert schedule.sync_due(101)
    assert schedule.wake_at(can_sync=True) == 101


def test_a_repair_skips_the_minimum_period_but_not_a_back_off(schedule):
    schedule.drifted()
    assert schedule.sync_due(100.1)
    schedule.failed(100.1)
    schedule.drifted()
    assert [schedule.sync_due(now) for now in (100.3, 100.4)] == [False, True]


def test_refusals_are_retried_ever_more_slowly_until_none_is_left(schedule):
    for pause in [0.25, 0.5, 1, 2, 4, *[8] * 2000]:
        schedule.refused(110)
        assert [schedule.retry_due(110 + pause + offset) for offset in (-0.01, 0)] == [False, True]
    schedule.nothing_refused()
    assert not schedule.retry_due(1e9)
    schedule.refused(110)
    assert schedule.sync_due(110.25)


def test_a_loop_that_cannot_sync_yet_sleeps_until_its_tick(schedule):
    schedule.changed()
    schedule.take_tend(200)
    assert schedule.wake_at(can_sync=False) == 200 + TICK


@pytest.mark.parametrize(("method", "period"), [("take_tend", TICK), ("take_config_check", CONFIG_POLL)])
def test_upkeep_is_due_once_in_each_period(schedule, method, period):
    take = getattr(schedule, method)
    assert [take(now) for now in (5, 5, 5 + period / 2, 5 + period)] == [True, False, False, True]
