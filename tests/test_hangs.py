from lockstep.cluster.hangs import Watch
from lockstep.cluster.mailbox import Present


def first_verdict(is_sending):
    watch = Watch(2, 100, 0)
    for now in range(1000):
        if watch.wants_roll_call(now):
            watch.answered(Present(0, 5, 5, "", is_sending), now)
            watch.answered(Present(1, 5, 4, "in step"), now)
        if report := watch.verdict(now):
            return now, report


def test_slow_storage_gets_longer_than_a_step_but_not_for_ever():
    now, report = first_verdict(False)
    assert 100 < now < 160 and report.startswith("rank 1 hung: ") and report.endswith("in step")
    now, report = first_verdict(True)
    assert 600 < now < 660 and report.startswith("rank 0 hung while writing to storage")
