"""Kills parts of tests/hosted/job.py at random moments. The benchmark does it a hundred times."""

import time
from collections import Counter


def next_step(lab, job, workers=None, old=None):
    """The first step of workers other than those that took the last, or the `old` one."""
    old = old or lab.sign()

    def is_new(sign):
        is_other = (sign.get("host"), sign.get("pid")) != (old.get("host"), old.get("pid"))
        return sign["time"] > old["time"] and is_other and workers in (None, sign["workers"])

    return job.wait_for(lambda: is_new(sign := lab.sign()) and sign, 300)


def run_with_kills(lab, arguments, folder, kinds, chance):
    """To its end, saving at every other step. It is submitted again when its driver has gone. Counts the kills."""
    counts = Counter()
    lab.pace(0.02)
    old, job = lab.sign(), lab.submit("job.py", f"{arguments} save_every=2step")
    for kind in kinds:
        is_early = chance.random() < 0.2  # While it starts, or recovers from the last.
        if not is_early:
            next_step(lab, job, old=old)
        time.sleep(chance.uniform(0, 8 if is_early else 1.5))
        if not kill(lab, kind, chance):
            next_step(lab, job, old=old)
            is_early = False
            if not kill(lab, kind, chance):  # The second host holds no worker.
                kind = "worker"
                assert kill(lab, kind, chance)
        old = lab.sign()
        counts.update([kind, *["early"] * is_early, *["during a save"] * (not is_early and is_saving(folder))])
        if kind in ("driver", "head host"):
            job.finish(status=None)
            job = lab.submit("job.py", f"{arguments} save_every=2step")
    lab.pace(0)
    job.finish(seconds=600)
    return counts


def kill(lab, kind, chance):
    """Says whether there was one to kill."""
    driver = [(lab.head, pid) for pid in lab.head.run("pgrep -f '^[^ ]*python [^ ]*/project/job.py' || true").split()]
    workers = [(h, pid) for h in (lab.head, lab.worker) for pid in h.run("pgrep -f ^ray::RayTrainW || true").split()]
    if kind in ("driver", "worker"):
        if not (found := driver if kind == "driver" else workers):
            return False
        host, pid = chance.choice(found)
        host.run(f"kill -9 {pid} || true")
        return True
    host = lab.head if kind == "head host" else lab.worker
    if not driver or (host is lab.worker and host not in dict(workers)):
        return False
    host.power_off()
    time.sleep(chance.uniform(0, 5))
    host.boot()
    return True


def is_saving(folder):
    """Whether a kill has left a checkpoint half written."""
    unfinished = [step for step in folder.glob("checkpoints/step-*") if not (step / "manifest.json").exists()]
    return bool(unfinished or [file for file in folder.glob("incoming/*/*") if file.name != "open"])
