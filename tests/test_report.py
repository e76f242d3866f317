"""`ls.report` and `lockstep report`, and their page in a browser."""

import html
import json
import math
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import fs
from scripts import TESTS
from test_control import command  # noqa: F401
from test_s3 import port, uri  # noqa: F401
from toys import Toy, fit_here, stop_and_resume

import lockstep as ls
from lockstep.reports import sweeps
from lockstep.reports.curves import Curve
from lockstep.trainers import history
from lockstep.trainers.storage import Folder
from lockstep.trainers.sweeps.ledger import SweepRecord, Trial

FIXTURES = TESTS / "fixtures"
TRICKS = ["</script><b>", "<img src=x onerror=a()>", r"$\no{x}$ $y$", "%{x} {{ 7*7 }}", "</svg>&lt;]]>", "_日本語\"'"]
PROBE = """<script>addEventListener("load", () => {
  const all = query => [...document.querySelectorAll(query)];
  const fits = text => {
    const own = text.getBoundingClientRect(), chart = text.closest("figure").getBoundingClientRect();
    return own.left >= chart.left && own.right <= chart.right && own.bottom <= chart.bottom;
  };
  document.body.textContent = JSON.stringify({
    tags: all("*").map(element => element.localName),
    attributes: all("*").flatMap(element => element.getAttributeNames()),
    links: all("[href]").map(element => element.getAttribute("href")),
    ids: all("[id]").map(element => element.id),
    requests: performance.getEntriesByType("resource").map(entry => entry.name),
    texts: all("h1, p, td, th, pre, b").map(element => element.textContent),
    drawn: all("svg text").map(element => element.textContent),
    tips: all("svg title").map(element => element.textContent),
    cut: all("svg text").filter(text => !fits(text)).map(element => element.textContent),
    heights: all("svg").map(element => element.getBoundingClientRect().height),
    overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
  });
})</script>"""


def page_of(dirs):
    return Path(ls.report(dirs)).read_text()


def section(page, title):
    return page.partition(f"<h2>{title}</h2>")[2].partition("</section>")[0]


def rows(part):
    """The cells of the first table, header first."""
    found = re.findall(r"<tr.*?</tr>", part.partition("</table>")[0], re.DOTALL)
    cells = [re.findall(r"<t[dh][ >].*?</t[dh]>", row, re.DOTALL) for row in found]
    return [[html.unescape(re.sub("<.*?>", "", cell)) for cell in row] for row in cells]


def chart(page, title):
    return page.partition(f"<figcaption><b>{title}</b>")[2].partition("</figure>")[0]


def old_run(name, values=None, **entries):
    """A copy of a sample, with other values in its history and other entries in its run.json."""
    run = Path(shutil.copytree(FIXTURES / "format-3", name))
    stored = json.loads((run / "run.json").read_text())
    entries["fields"] = stored["fields"] | entries.get("fields", {})
    (run / "run.json").write_text(json.dumps(stored | entries))
    if values:
        tables = [
            pa.table(
                [steps, steps / 10, steps * 1.0, *(pa.repeat(t, len(y)) for t in ("train", n)), y],
                schema=history.SCHEMA,
            )
            for n, y in values.items()
            if len(steps := np.arange(1, len(y) + 1))
        ]
        pq.write_table(pa.concat_tables(tables), run / "history/00000000.parquet")
    return name


def made_sweep(space, trials, with_runs=0):
    folder = Folder.at(shutil.copytree(FIXTURES / "sweep-1", "s"))
    record = SweepRecord.read(folder)
    record.space = space
    record.retrain["words"] = {"program": ["python", "run.py"], "names_train": False, "arguments": []}
    record.write(folder)
    for number, entries in enumerate(trials):
        Trial(number, number, **{"status": "finished", "step": 16} | entries).write(folder)
    for number in range(2, with_runs):
        os.symlink("trial-0000", f"s/trial-{number:04d}")
    return "s"


def test_runs_side_by_side(command):  # noqa: F811
    class Skips(Toy):
        def step(self, model, batch):
            outputs = super().step(model, batch)
            return outputs | {"loss": outputs["loss"] * (math.nan if self.progress.step in (2, 3) else 1)}

    class Diverges(Toy):
        def after_update(self, model):
            if self.progress.step == 13:
                model[-1].weight.fill_(1e308)

    resumed = stop_and_resume(Toy, 6, lr=0.5)
    skips = fit_here(Skips(), dir="all/lr=low")
    back = fit_here(Diverges(train_for="60step", eval_every="10step", rollbacks=1), dir="all/back")
    shutil.copytree(resumed.dir, "all/resumed")
    assert command("report", "all", "dir=all/lr=low", "out=new/page.html") == "new/page.html\n"
    page = Path("new/page.html").read_text()

    header, *differing = rows(section(page, "Fields that differ"))
    assert set(header) == {"run", "Trainer class", "train_for", "lr", "eval_every", "rollbacks"}
    assert {row[0]: row[header.index("lr")] for row in differing} == {
        "back": "0.02",
        "lr=low": "0.02",
        "resumed": "0.5",
    }
    kept = rows(section(page, "Best and latest"))
    for role, checkpoint in (("best", resumed.best), ("latest", resumed.latest)):
        assert ["resumed", role, str(checkpoint.step), *(f"{v:#.4g}" for v in checkpoint.metrics.values())] in kept
    assert re.findall("<title>(.*?)</title>", chart(page, "val/loss"))[::2] == ["resumed", "lr=low", "back"]

    header, *spent = rows(section(page, "Where the time went"))
    assert header[2:] == ["data", "compute", "communication", "evaluation", "saving", "total"]
    for kind, cell in zip(header[2:-1], spent[2][2:], strict=False):
        total = sum(row["value"] for row in resumed.usage.to_pylist() if row["name"] == f"{kind}_seconds")
        assert float(cell.split()[0]) == pytest.approx(total, abs=0.051 if total > 10 else 0.0051)
    _, rolled, skipped, restarted = rows(section(page, "Restarts, skipped steps and rollbacks"))
    assert back.rollbacks == [range(10, 33)] and rolled == ["back", "0", "0", "1: gave up steps 10 to 32"]
    assert skips.latest.standing.skipped == 2 and skipped == ["lr=low", "0", "2 by step 15", "0"]
    assert restarted[1].startswith("1: at step 8 on 1 worker, 20") and restarted[2:] == ["0", "0"]
    assert "dasharray" in chart(page_of(resumed), "loss") and "dasharray" not in chart(page_of(back), "loss")


def test_a_run_that_is_training_and_then_fails_with_no_checkpoint():
    pages = []

    class Looks(Toy):
        def after_update(self, model):
            if self.progress.step == 3:
                pages.append(page_of("r"))
                raise ls.RunFailed("The cause.")

    with pytest.raises(ls.RunFailed):
        fit_here(Looks(), dir="r")
    pages.append(page_of("r"))
    assert "<dd>running</dd>" in pages[0] and "<dd>failed</dd>" in pages[1] and "The cause." in pages[1]
    assert all("No checkpoint: r." in page and "No values" in page and "older Lockstep" not in page for page in pages)


def test_old_formats_have_no_time_data_and_need_neither_torch_nor_ray():
    words = [sys.executable, "-X", "importtime", "-c", "import sys, lockstep as ls; ls.report(sys.argv[1])", FIXTURES]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert not re.search(r"\| +(torch|ray)$|Warning", done.stderr, re.MULTILINE)
    page = Path("report.html").read_text()
    assert "No time data, since an older Lockstep recorded none: format-1, format-2, format-3" in page
    assert "Restarts were not recorded: trial-0000, trial-0001." in page
    assert rows(section(page, "Leaderboard"))[1][:6] == ["1", "trial-0000", "finished", "1.064", "1.231", "0.1"]


def test_a_run_killed_before_its_usage_was_written_is_not_called_old():
    assert "No time data has been recorded so far: r." in page_of(old_run("r", status="running"))


def test_an_old_run_that_was_continued_says_which_steps_have_no_time():
    shutil.rmtree(Path(fit_here(Toy(train_for="1ep"), dir="r").dir, "usage"))
    page = page_of(fit_here(Toy(), dir="r"))
    assert "No time data for r before step 5." in page and "1: at step 5 on 1 worker" in page


@pytest.mark.filterwarnings("error")
def test_values_that_no_axis_can_hold():
    nan, inf = math.nan, math.inf
    values = {"none": [nan] * 3, "some": [1, nan, 2, inf, -inf], "huge": [1e308, -1e308, 1], "wide": [1e-99, 1e99]}
    page = page_of(
        old_run("r", {n: np.array(y, float) for n, y in (values | {"zero": [0], "tiny": [5e-324, 1]}).items()})
    )
    assert [name for name in values if "not finite" in chart(page, name)] == ["none", "some", "huge"]
    assert "log scale" in chart(page, "wide") and "<svg" in chart(page, "zero") and "<svg" in chart(page, "tiny")


@given(st.lists(st.floats(-1e50, 1e50) | st.just(math.nan), min_size=1, max_size=200), st.integers(1, 20))
def test_thinning_keeps_the_ends_and_near_each_value_one_as_high_and_one_as_low(values, bins):
    steps = np.arange(len(values))
    thin = Curve(steps, steps, steps, np.array(values)).thinned(bins)
    assert len(thin) <= 3 * bins + 2 and {0, len(values) - 1} <= set(thin.step) and all(np.diff(thin.step) > 0)
    for step, value in enumerate(values):
        near = thin.value[abs(thin.step - step) <= len(values) / bins]
        assert any(np.isnan(near)) if math.isnan(value) else any(near >= value) and any(near <= value)


def test_the_trend_is_the_mean_of_what_is_finite_in_each_bin():
    steps = np.arange(11)
    thin = Curve(steps, steps, steps, np.array([1, 2, 9, math.inf, *[math.nan] * 4, 3, 4, 8])).thinned(3)
    np.testing.assert_array_equal(thin.trend, np.array([4, math.nan, 5])[thin.step // 4])


def test_a_million_steps_make_a_small_page_that_shows_one_spike_and_one_nan():
    loss = np.random.RandomState(0).rand(10**6) - 0.5
    loss[777_777], loss[123_456] = 40, math.nan
    page = page_of(old_run("r", {"loss": loss}))
    assert len(page) < 50_000 and ">40</text>" in chart(page, "loss") and "not finite" in chart(page, "loss")


def test_a_sweep_of_hundreds():
    rates = np.logspace(-5, -1, 300).tolist()
    trials = [
        {"values": {"lr": lr, "kind": "abc"[i % 3]}, "metrics": {"loss": 1 + abs(i - 100.2)}}
        for i, lr in enumerate(rates)
    ]
    trials[7] |= {"status": "failed", "cause": "Diverged", "metrics": {"loss": 0.0}}
    page = page_of(made_sweep({"lr": "1e-05 to 0.1, log scale", "kind": "one of 'a', 'b', 'c'"}, trials, 300))
    order = [f"trial-{number:04d}" for number in ls.Sweep("s").table["trial"].to_pylist()]
    assert [row[1] for row in rows(section(page, "Leaderboard"))[1:]] == order and order[0] == "trial-0100"
    for name in ("lr", "kind"):
        assert sorted(re.findall(r"<title>(trial-\d+)", chart(page, name))) == sorted(order)
    assert ">log scale<" in chart(page, "lr") and "loss failed" in chart(page, "lr")
    assert re.findall(r">([a-z])</text>", chart(page, "kind")) == ["a", "b", "c"]
    assert "95 of the 295 others" in page and len(page) < 700_000


@pytest.mark.parametrize(
    ("values", "described", "places", "scale"),
    [
        ([0.2, 0.3], "0.1 to 0.5, log scale", [0.2, 0.3], (True, ())),
        ([0.001, 0.9], "0 to 1, linear scale", [0.001, 0.9], (False, ())),
        ([16, 256], "one of 16, 256", [16, 256], (True, ())),
        ([0, 0.1], "one of 0, 0.1", [0, 0.1], (False, ())),
        ([None, 10, 2, 10], "", [2, 1, 0, 1], (False, ["2", "10", "null"])),
        ([True, False], "", [1, 0], (False, ["false", "true"])),
        ([[64, 32], [8]], "", [0, 1], (False, ["[64, 32]", "[8]"])),
    ],
)
def test_the_axis_of_a_field(values, described, places, scale):
    assert sweeps.place(values, described) == (places, scale)


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium")
@pytest.mark.filterwarnings("error")
def test_in_a_browser_what_users_wrote_is_text_and_nothing_is_requested():
    joined = " ".join(TRICKS)
    fields = {"description": joined, "monitor": None} | {trick: trick for trick in TRICKS}
    named = "runs/<img src=x onerror=a()>"
    old_run(
        named,
        {trick: np.ones(2) for trick in TRICKS},
        fields=fields,
        trainer=TRICKS[0],
        status="failed",
        message=joined,
    )
    old_run("runs/plain", fields={"description": "\x00\x1b\ud800 " + "long" * 500})
    trials = [{"values": {joined: trick}, "metrics": {"loss": 1.0, trick: 2.0}} for trick in [*TRICKS, "\x00\ud800"]]
    trials += [
        {"values": {joined: "w" * 99}, "status": "failed", "cause": TRICKS[1], "traceback": f"{joined}\n{joined}"}
    ]
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        page = page_of(["runs", made_sweep({joined: joined}, trials)])
    # Without its policy, so that the escaping alone must hold, and the probe may run.
    unguarded, policies = re.subn(r'<meta http-equiv="Content-Security-Policy"[^>]*>', "", page)
    Path("probe.html").write_text(unguarded + PROBE)
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --user-data-dir=profile --window-size=1000,800 --dump-dom"
    words = [
        "chromium",
        *flags.split(),
        *["--no-sandbox"] * (os.geteuid() == 0),
        Path("probe.html").absolute().as_uri(),
    ]
    dom = subprocess.run(words, capture_output=True, text=True, check=True, timeout=120).stdout
    seen = json.loads(html.unescape(re.search("<body>(.*)</body>", dom, re.DOTALL)[1]))

    assert policies == 1 and seen["requests"] == [] and not re.search(r"url\((?!#)|@import", page)
    assert seen["tags"].count("script") == 1 and "img" not in seen["tags"]
    assert not [name for name in seen["attributes"] if name.startswith(("on", "src"))]
    assert {link.removeprefix("#") for link in seen["links"]} <= {"data:,", *seen["ids"]}
    assert len(set(seen["ids"])) == len(seen["ids"])
    assert {*TRICKS, *(f"train/{trick}" for trick in TRICKS), joined, f"{joined}\n{joined}"} <= {
        text.strip() for text in seen["texts"]
    } | {text.partition("\n\n")[2] for text in seen["texts"]}
    assert {*TRICKS[:1], *TRICKS[2:], r"\x00\ud800", "<img src=\N{HORIZONTAL ELLIPSIS}onerror=a()>"} <= set(
        seen["drawn"]
    )
    assert named in seen["tips"] and f"trial-0001: {joined}={TRICKS[1]}, loss 1.000" in seen["tips"]
    assert len(seen["heights"]) > 10 and min(seen["heights"]) > 150 and seen["cut"] == [] and seen["overflow"] == 0


def test_from_and_to_s3(uri, command):  # noqa: F811
    filesystem, path = fs.FileSystem.from_uri(uri("all"))
    for name in ("format-3", "sweep-1"):
        for file in filter(Path.is_file, (FIXTURES / name).rglob("*")):
            Folder.at(uri("all")).write(str(file.relative_to(FIXTURES)), file.read_bytes())
    assert command("report", uri("all"), f"out={uri('all/page.html')}") == f"s3://{path}/page.html\n"
    page = filesystem.open_input_stream(f"{path}/page.html").read().decode()
    assert f"Episodic in s3://{path}/format-3" in page and "hidden@" not in page and "endpoint_override" not in page
    assert rows(section(page, "Leaderboard")) == rows(section(page_of(FIXTURES / "sweep-1"), "Leaderboard"))
    assert "neither a run nor a sweep" in command("report", uri("nothing"), status=2)
    assert "is not a file" in command("report", uri("all"), f"out={uri('all')}", status=2)


def test_only_a_report_or_a_named_file_is_replaced(command):  # noqa: F811
    run, file = str(FIXTURES / "format-1"), Path("report.html")
    file.write_text("mine")
    assert "is not a report" in command("report", run, status=2) and file.read_text() == "mine"
    command("report", run, "out=report.html")
    assert "<h1>format-1" in file.read_text()
    assert command("report", str(FIXTURES / "format-2")) == "report.html\n" and "<h1>format-2" in file.read_text()


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "usage: lockstep report DIR"),
        (["out=a.html"], "usage: lockstep report DIR"),
        (["r", "--out", "a.html"], "usage: lockstep report DIR"),
        (["r", "out=a", "out=b"], "usage: lockstep report DIR"),
        (["r", "nowhere"], "nowhere is neither a run nor a sweep"),
        (["r/run.json"], "neither a run nor a sweep"),
        (["r", "out="], "is not a file"),
        (["r", "out=r"], "is not a file"),
        (["r", "out=pipe"], "is not a file"),
        (["r", "out=r/run.json/a.html"], "choose another place"),
        (["newer"], "Upgrade Lockstep"),
    ],
)
def test_mistakes(command, words, message):  # noqa: F811
    old_run("r"), old_run("newer", format=99), os.mkfifo("pipe")
    said = command("report", *words, status=2)
    assert message in said and said.count("\n") == 1 and not list(Path().glob("*.html"))


@pytest.mark.parametrize(("dirs", "message"), [([], "nothing to report on"), (None, "got a NoneType"), ([3], "a int")])
def test_mistakes_in_python(dirs, message):
    with pytest.raises(ls.Refused, match=message):
        ls.report(dirs)
