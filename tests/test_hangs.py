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


def test_a_report_names_the_host_of_each_rank_that_hangs():
    watch = Watch(4, 100, 0, {0: "10.0.0.2", 1: "10.0.0.3", 2: "10.0.0.2", 3: "10.0.0.3"})
    watch.answered(Present(0, 5, 5, ""), 0)
    assert watch.wants_roll_call(200)
    watch.answered(Present(0, 5, 5, ""), 200)
    assert watch.verdict(210).startswith("ranks 1, 3 on 10.0.0.3 and rank 2 on 10.0.0.2 hung and stopped answering")
