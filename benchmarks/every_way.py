"""Times each feature through each way in, on a small and a large input, beside a floor or a peer.

Each figure is of one try. `ray submit` needs root, for the namespaces of tests/hosts.py.
"""

import argparse
import os
import sys
import tempfile
from collections import deque
from contextlib import ExitStack
from itertools import islice
from pathlib import Path

import every_way_long
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from every_way_formats import FORMATS
from every_way_job import READY_MADE, TRAINERS
from every_way_ways import Case, CommandLine, Python, Submit, hosts, timed, two_hosts
from matplotlib.figure import Figure

import lockstep as ls
from lockstep.datasets.threads import cores
from lockstep.trainers.history import HistoryWriter, Row

SIZES = {"small": 0.01, "large": 1.0}
TABLE_ROWS, MODEL_ROWS, STEPS = 200_000, 51_200, 1_000_000
"""The large inputs."""
RATES = [1e-4, 3e-4, 1e-3, 3e-3]


def model_rows(size):
    """Whole batches, and enough for a few-shot episode of each class."""
    return max(5, round(MODEL_ROWS * size / 128)) * 128


def plain_steps(trainer, steps):
    deque(islice(trainer.loop(), steps), 0)


def write_model_rows(folder, size):
    folder.mkdir()
    columns = TRAINERS["Classification"](rows=model_rows(size)).columns()
    table = pa.table(
        {"x": pa.FixedShapeTensorArray.from_numpy_ndarray(columns["x"].numpy()), "y": columns["y"].numpy()}
    )
    pq.write_table(table, folder / "rows.parquet", 6400, use_dictionary=False)
    return len(table)


def formats(data, tag, size):
    """An epoch of a model of two numbers, from a cold cache."""
    for name, format in FORMATS.items():
        (folder := data / f"{name}-{tag}").mkdir()
        format.write(folder, rows := max(10, round(TABLE_ROWS * size / format.rows_to_a_file)))
        settings = {"files": f"{{data}}/{folder.name}", "dir": f"{{out}}/{folder.name}"}

        def read(folder=folder, format=format):
            return [format.read(file) for file in folder.rglob("*.*")]

        yield Case(f"an epoch of {name}", f"{rows:,} rows", "train", "Tiny", settings, f"{format.reader} reading", read)


def trainers(data, tag, size):
    """Each ready-made Trainer, with the making of its data."""
    rows = model_rows(size)
    steps = rows // 128
    for name in READY_MADE:
        fields = {"rows": rows, "train_for": f"{steps}step", "eval_every": f"{steps}step"}
        settings, trainer = fields | {"dir": f"{{out}}/{name}-{tag}"}, TRAINERS[name](**fields)
        loop = "a plain loop", lambda trainer=trainer: plain_steps(trainer, steps)
        yield Case(f"`ls.{name}`", f"{steps:,} steps", "train", name, settings, *loop)


def commands(data, tag, size):
    """A run on Parquet, and all that is done with it afterwards."""
    rows = write_model_rows(folder := data / f"table-{tag}", size)
    steps, saved, path = rows // 128, data / f"state-{tag}.pt", f"{{data}}/{folder.name}"
    fields = {"files": path, "width": 256 if size > 0.1 else 32, "train_for": f"{steps}step"}
    trainer = TRAINERS["Table"](**fields | {"files": str(folder)})
    torch.save(trainer.build_model().state_dict(), saved)

    def load():
        model = trainer.build_model()
        model.load_state_dict(torch.load(saved))
        return model

    @torch.no_grad()
    def each_batch(function):
        model, columns = load(), trainer.columns()
        return [function(model, {n: c[i : i + 128] for n, c in columns.items()}) for i in range(0, rows, 128)]

    def evaluate():
        return float(sum(each_batch(lambda model, batch: trainer.by_hand(model, batch, None)["loss"])))

    def train(steps=steps):
        plain_steps(trainer, steps)
        evaluate()
        torch.save(load().state_dict(), saved)

    def predict():
        chances = torch.cat(each_batch(lambda model, batch: model(batch["x"]).softmax(1))).numpy()
        columns = {"class": chances.argmax(1), "chances": pa.FixedShapeTensorArray.from_numpy_ndarray(chances)}
        pq.write_table(pa.table(columns), data / "predictions.parquet")

    def export():
        shapes = [{0: torch.export.Dim("rows")}]
        torch.export.save(torch.export.export(load(), (torch.rand(2, 784),), dynamic_shapes=shapes), data / "peer.pt2")

    def case(feature, command, settings, peer, by_peer):
        settings = fields | {"dir": f"{{out}}/run-{tag}"} | settings
        return Case(feature, f"{rows:,} rows, width {fields['width']}", command, "Table", settings, peer, by_peer)

    yield case("train for an epoch", "train", {}, "a plain loop", train)
    yield case("evaluate", "evaluate", {}, "a plain loop", evaluate)
    yield case("predict", "predict", {"data": path, "out": f"{{out}}/predicted-{tag}"}, "a plain loop", predict)
    yield case("export", "export", {"out": f"{{out}}/model-{tag}.pt2"}, "`torch.export`", export)
    yield case("resume for a step", "train", {"train_for": f"{steps + 1}step"}, "a plain loop", lambda: train(1))
    space = {"lr": RATES, "stopping": "none", "parallel": cores(), "dir": f"{{out}}/sweep-{tag}"}
    yield case(f"sweep {len(RATES)} trials", "sweep", space, "plain loops in turn", lambda: [train() for _ in RATES])


def viewing(data, tag, size):
    """`show` and `report`, on a made-up history that is logged as often as by default."""
    (folder := data / f"viewed-rows-{tag}").mkdir()
    FORMATS["parquet"].write(folder, 10)
    timed(lambda: ls.fit(TRAINERS["Tiny"](files=str(folder)), dir=data / f"viewed-{tag}", device="cpu"))
    run, steps = ls.Run(data / f"viewed-{tag}"), max(50, round(STEPS * size))
    writer = HistoryWriter(run.folder, 0)
    for step in range(50, steps + 1, 50):
        for name in ("loss", "accuracy", "lr"):
            writer.add(Row(step, step / 1000, float(step), "train", name, np.random.rand()))
    writer.flush()

    def read():
        return pa.concat_tables(pq.ParquetFile(file).read() for file in sorted(Path(run.dir, "history").iterdir()))

    def draw():
        table = read()
        for first in range(3):
            (figure := Figure()).subplots().plot(*(table[column].to_numpy()[first::3] for column in ("step", "value")))
            figure.savefig(data / "peer.svg")

    dir, input = {"dir": f"{{data}}/viewed-{tag}"}, f"{steps:,} steps"
    yield Case("show", input, "show", None, dir, "pyarrow reading", read, "pyarrow.parquet")
    settings, imports = dir | {"out": "{out}/report.html"}, "pyarrow.parquet, matplotlib.figure"
    yield Case("report", input, "report", None, settings, "matplotlib drawing", draw, imports)


def help(data, tag, size):
    """It has no input, and no call in Python."""
    if tag == "small":
        yield Case("`lockstep --help`", "", "--help", None, {}, imports="argparse")
        yield Case("`python run.py --help`", "", "run.py --help", None, {}, imports="argparse")


def long(data, scale):
    """A million steps, and an epoch of ten times the large input."""
    print_header(every_way_long.HEADER)
    (narrow := data / "long-narrow").mkdir()
    FORMATS["parquet"].write(narrow, max(1000, round(TABLE_ROWS * scale)))
    steps, fields = max(100, round(STEPS * scale)), {"files": str(narrow), "batch_size": 32}
    print_row(every_way_long.tenths(f"{steps:,} steps", "Tiny", fields, steps, data / "many-steps", {}))

    rows = 10 * write_model_rows(usual := data / "long-usual", scale)
    (tenfold := data / "long-tenfold").mkdir()
    for number in range(10):
        os.link(usual / "rows.parquet", tenfold / f"{number}.parquet")
    fields, for_peer = {"files": str(tenfold)}, {"files": str(usual)}
    print_row(every_way_long.tenths(f"{rows:,} rows", "Table", fields, rows // 128, data / "many-rows", for_peer))


PARTS = {part.__name__: part for part in (help, viewing, formats, trainers, commands)}
WAYS = ("python", "command-line", "submit")


def print_row(cells):
    print(f"| {' | '.join(cells)} |", flush=True)


def print_header(cells):
    print()
    print_row(cells)
    print("|---" * len(cells) + "|")


def measure(part, data, ways, options):
    """A first pass in Python is not counted, since it pays for imports."""
    warming = Python(data)
    for case in part(data, "first", 0):
        timed(case.by_peer)
        warming.seconds(case)
    for tag, size in SIZES.items():
        for case in part(data, tag, size * options.scale):
            by_peer = timed(case.by_peer) if case.by_peer else 0.0
            for way in ways:
                if isinstance(way, Submit) and tag == "small" and case.trainer and not options.all:
                    continue
                floor, to_come_in = way.floor(case.imports)
                if beside := " + ".join(filter(None, [floor, case.peer])):
                    ours, theirs = way.seconds(case), to_come_in + by_peer
                    figures = [f"{ours:.3f} s", beside, f"{theirs:.3f} s", f"{ours / theirs:.2f}"]
                    print_row([case.feature, case.input, way.title, *figures])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", choices=[*PARTS, "long"], default=list(PARTS), help="default: all but long"
    )
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the size of every input")
    parser.add_argument(
        "--all",
        action="store_true",
        help="also submit each Trainer's small input, where nearly all the time is the workers' start",
    )
    options = parser.parse_args()
    parts = [PARTS[name] for name in options.only if name in PARTS]
    on_hosts = bool(parts) and "submit" in options.ways
    if on_hosts and (reason := hosts.why_not()):
        sys.exit(f"`ray submit` on two hosts {reason}. Leave it out with --ways python command-line.")
    os.environ["RAY_ADDRESS"] = "local"

    with ExitStack() as stack:
        data = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if lab := on_hosts and hosts.Lab(data):
            data = lab.shared
        if parts:
            print_header(["Feature", "Input", "Way in", "Lockstep", "Floor or peer", "Its time", "Lockstep over it"])
        ways = [way(data) for name, way in zip(WAYS, (Python, CommandLine), strict=False) if name in options.ways]
        with ExitStack() as cluster:
            ways += [cluster.enter_context(two_hosts(lab))] if lab else []
            for part in parts:
                measure(part, data, ways, options)
        if "long" in options.only:
            long(data, options.scale)


if __name__ == "__main__":
    main()
