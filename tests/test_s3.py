"""Data and run directories in an object store: a real S3 server on loopback."""

import time
import uuid
from collections import Counter
from pathlib import Path
from urllib.parse import urlparse

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from samples import flat, image_bytes, lists, save, sound_bytes, tar_bytes, toy, toy_table, trainer_of
from sweeps import Four, assert_same_sweep, sweep
from test_inbox import check_delivery, check_fence
from toys import Everything, Toy, assert_close, assert_same_run, fit_here, here, plain_loop, rows, stopping_at

import lockstep as ls
from lockstep.datasets import generators, retries
from lockstep.datasets.feed import Here, Seat, open_feeds
from lockstep.datasets.splits import make_readable
from lockstep.trainers import lock
from lockstep.trainers.preparation import prepare
from lockstep.trainers.storage import Folder
from lockstep.trainers.trainer import plan

moto_server = pytest.importorskip("moto.server")


@pytest.fixture(scope="module")
def port():
    server = moto_server.ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield server.get_host_and_port()[1]
    server.stop()


@pytest.fixture
def uri(port, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    monkeypatch.setattr(lock, "_RENEW_SECONDS", 0.1)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 2.0)
    bucket = uuid.uuid4().hex
    query = f"scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1&allow_bucket_creation=true"

    def make(path):
        return f"s3://key:hidden@{bucket}/{path}?{query}"

    fs.FileSystem.from_uri(make(""))[0].create_dir(bucket)
    return make


def test_a_run_on_s3_stops_and_resumes(uri, capsys):
    class FromS3(stopping_at(Everything, 6)):
        def build_data(self):
            return {"train": ls.read(uri("data")), "val": rows(11, 1)}

    filesystem, path = fs.FileSystem.from_uri(uri("data/train.parquet"))
    pq.write_table(pa.table({name: list(column) for name, column in rows(50, 0).items()}), path, filesystem=filesystem)
    with pytest.raises(KeyboardInterrupt):
        fit_here(FromS3(), dir=uri("run"), keep=1)
    assert ls.Run(uri("run")).status == "stopped"
    run = fit_here(FromS3(), dir=uri("run"), keep=1)
    assert_same_run(run, fit_here(Everything(), keep=1))
    assert run.latest.path.startswith("s3://")
    assert "hidden" not in capsys.readouterr().out + Folder.at(uri("run")).read("run.json").decode()


def test_a_live_lease_refuses_and_a_dead_one_does_not(uri):
    folder = Folder.at(uri("run"))
    with lock.Lock(folder).hold(), pytest.raises(ls.Refused, match="in use"):
        fit_here(Toy(), dir=uri("run"))
    folder.write(lock.NAME, b"killed 1.0")
    assert fit_here(Toy(), dir=uri("run")).status == "finished"


def test_a_start_that_lost_its_lease_writes_no_more(uri, monkeypatch):
    class Overtaken(Toy):
        def step(self, model, batch):
            if self.progress.step == 2:
                Folder.at(uri("run")).write(lock.NAME, b"another 1.0")
            return super().step(model, batch)

    monkeypatch.setattr(lock.Lock, "_renew", lambda *_: None)
    with pytest.raises(ls.RunFailed, match="taken over"):
        fit_here(Overtaken(), dir=uri("run"))
    assert ls.Run(uri("run")).checkpoints == []


def put(uri, data):
    filesystem, path = fs.FileSystem.from_uri(uri)
    with filesystem.open_output_stream(path, compression=None) as stream:
        stream.write(data)


def test_every_format_from_a_folder_a_glob_and_a_file(uri):
    np.save("x.npy", np.arange(3))
    np.savez("x.npz", x=np.arange(3))
    pq.write_table(pa.table({"x": range(3)}), "x.parquet")
    pyarrow.feather.write_feather(pa.table({"x": range(3)}), "x.arrow")
    save("x.csv", "x\n0\n1\n2\n")
    save("x.jsonl", '{"x": 0}\n{"x": 1}\n{"x": 2}\n')
    save("x.tar", tar_bytes({f"{i}.x": b"%d" % i for i in range(3)}))
    for path in list(Path().glob("x.*")):
        put(uri(f"{path.suffix[1:]}/{path}"), path.read_bytes())
        for asked in (path.suffix[1:], f"*/*{path.suffix}", f"{path.suffix[1:]}/{path}"):
            assert list(map(int, lists(ls.read(uri(asked)))["x"])) == [0, 1, 2]
    for i, name in enumerate("ab"):
        put(uri(f"images/{name}/1.png"), image_bytes(flat(i, 1, 1)))
        put(uri(f"sounds/{name}/1.wav"), sound_bytes([i / 2]))
    assert lists(ls.read(uri("images"), channels=1))["image"] == [[[[0]]], [[[1]]]]
    assert lists(ls.read(uri("sounds")))["audio"] == [[0], [0.5]]


@pytest.fixture
def served(monkeypatch):
    """The bytes of objects that the server has sent, by suffix."""
    from moto.s3.responses import S3Response

    sent, respond = Counter(), S3Response.key_response

    def counting(self, request, url, headers):
        response = respond(self, request, url, headers)
        if request.method == "GET":
            sent[urlparse(url).path.rpartition(".")[2]] += len(response[2])
        return response

    monkeypatch.setattr(S3Response, "key_response", counting)
    return sent


def test_workers_stream_their_share_from_a_cache_on_s3_once_an_epoch(uri, served, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", uri("cache"))
    monkeypatch.setattr("lockstep.datasets.order.CHUNKS", 8)
    monkeypatch.setattr("lockstep.datasets.order._LANES", 2)
    monkeypatch.setattr("lockstep.datasets.splits.CHUNKS", 8)
    wide = pa.FixedShapeTensorArray.from_numpy_ndarray(np.random.RandomState(0).rand(768, 4000))
    pq.write_table(pa.table({"x": wide}), "x.parquet")
    put(uri("data/x.parquet"), Path("x.parquet").read_bytes())
    time.sleep(3)  # The checksum of a file is noted only once its time stamp has settled.

    def read_by(rank, first):
        served.clear()
        trainer, splits, _ = prepare(trainer_of(ls.read(uri("data"), window=256), batch_size=32), needs=())
        splits["train"].describe()
        splits = make_readable(splits)
        feed = open_feeds(splits, Here(splits), Seat(16, rank, 2), 0, generators.CPU)["train"]
        list(feed.steps(plan(trainer, splits["train"])[0], first, 24))
        return served["arrow"] / wide.nbytes, served["parquet"] / wide.nbytes

    assert 0.5 <= read_by(0, 0)[0] < 0.7
    share, of_the_files = read_by(1, 0)
    assert 0.5 <= share < 0.7 and of_the_files < 0.01
    assert 0.5 / 3 <= read_by(0, 20)[0] < 0.7 / 3


def test_ray_workers_stream_from_s3(uri, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_CACHE", uri("cache"))
    pq.write_table(toy_table(), "x.parquet")
    put(uri("data/x.parquet"), Path("x.parquet").read_bytes())
    trainer = toy(lambda: ls.read(uri("data"), window=24), train_for="1ep")
    assert_close(ls.fit(trainer, workers=2, device="cpu").latest.weights(), plain_loop(trainer, 5))


def test_a_checkpoint_on_s3_is_forked_evaluated_predicted_and_exported_there(uri, capsys):
    class Predicting(Toy):
        def predict_step(self, model, batch):
            return {"id": batch["id"]}

    run = fit_here(Predicting(train_for="2ep"), dir=uri("run"))
    assert here(ls.evaluate, Predicting(), run.latest) == run.metrics
    here(ls.predict, Predicting(), uri("run"), "val", uri("out"))
    filesystem, path = fs.FileSystem.from_uri(uri("out"))
    assert pq.read_table(path, filesystem=filesystem)["id"].to_pylist() == list(range(11))
    ls.export(Predicting(), run.latest, uri("models/m.safetensors"))
    assert fit_here(Toy(init_from=uri("models/m.safetensors"), lr=0), dir="weights").metrics == run.metrics
    assert fit_here(Toy(), fork=run.latest, dir="fork").metrics == fit_here(Toy()).metrics
    written = [Path(name, "run.json").read_text() for name in ("weights", "fork")] + [capsys.readouterr().out]
    assert "hidden" not in "".join(written) + run.folder.read("result.json").decode()


@pytest.mark.long
def test_a_sweep_on_s3_is_continued_and_reopened(uri, capsys):
    space, options = {"lr": "1e-4..0.1"}, {"search": "tpe", "parallel": 1}
    sweep(Four(), space, 2, dir=uri("s"), **options)
    sweep(Four(), space, 4, dir=uri("s"), **options)
    assert_same_sweep(ls.Sweep(uri("s")), sweep(Four(), space, 4, **options))
    assert ls.Sweep(uri("s")).best.best.weights() and "hidden" not in capsys.readouterr().out


def test_a_worker_delivers_to_s3_unless_it_was_replaced(uri, monkeypatch):
    check_delivery(Folder.at(uri("run")))
    check_fence(Folder.at(uri("fenced")), monkeypatch)


@pytest.fixture
def failing(monkeypatch):
    """The server answers 503 to the requests for which `failing.when(method, path)` holds."""
    answer = moto_server.DomainDispatcherApplication.__call__

    def call(self, environ, start_response):
        if not call.when(environ["REQUEST_METHOD"], environ["PATH_INFO"]):
            return answer(self, environ, start_response)
        start_response("503 Slow Down", [("Content-Type", "application/xml")])
        return [b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"]

    call.when = lambda *_: False
    monkeypatch.setattr(moto_server.DomainDispatcherApplication, "__call__", call)
    return call


def test_errors_that_pass_are_retried(uri, failing, monkeypatch):
    """Each outage lasts until the client has given up by itself."""
    outages, retried = {}, []

    class Streamed(Everything):
        def build_data(self):
            return {"train": ls.read(uri("data"), window=20), "val": rows(11, 1)}

        def after_update(self, model):
            super().after_update(model)
            if self.progress.step == 2:
                outages.update({"GET": "/data/", "PUT": "/step-000010/"})

    def outlast(self, error, wait=retries.Patience.outlast):
        retried.extend(outages.pop(method) for method, part in list(outages.items()) if part[1:] in str(error))
        wait(self, error)

    filesystem, path = fs.FileSystem.from_uri(uri("data/x.npy"))
    for name, column in rows(50, 0).items():
        with filesystem.open_output_stream(path.replace("x.npy", f"{name}.npy")) as stream:
            np.save(stream, column)
    expected = fit_here(Streamed())
    outages.clear()
    monkeypatch.setattr(retries.Patience, "outlast", outlast)
    failing.when = lambda method, path: outages.get(method, "none") in path
    assert_same_run(fit_here(Streamed(), dir=uri("run")), expected)
    assert sorted(retried) == ["/data/", "/step-000010/"]


def test_an_error_that_stays_ends_the_run_and_leaves_its_checkpoints(uri, failing, monkeypatch):
    monkeypatch.setattr(retries, "PATIENCE_SECONDS", 0.5)
    failing.when = lambda method, path: "step-000010" in path
    with pytest.raises(ls.RunFailed, match=r"Cannot write s3://.*step-000010.*SLOW_DOWN"):
        fit_here(Toy(), dir=uri("run"))
    failing.when = lambda *_: False
    assert ls.Run(uri("run")).latest.step == 5


def test_a_write_is_not_tried_again_once_the_lease_has_passed_on(uri, failing, monkeypatch):
    def outlast(self, error, wait=retries.Patience.outlast):
        if "SLOW_DOWN" in str(error):
            failing.when = lambda *_: False
            Folder.at(uri("run")).write(lock.NAME, b"another 1.0")
        wait(self, error)

    monkeypatch.setattr(lock.Lock, "_renew", lambda *_: None)
    monkeypatch.setattr(retries.Patience, "outlast", outlast)
    failing.when = lambda method, path: method == "PUT" and "step-000010" in path
    with pytest.raises(ls.RunFailed, match="taken over"):
        fit_here(Toy(), dir=uri("run"))
    assert [checkpoint.step for checkpoint in ls.Run(uri("run")).checkpoints] == [5]


def test_a_missing_bucket_is_not_retried(uri, capsys):
    with pytest.raises(ls.RunFailed, match="Cannot write"):
        fit_here(Toy(), dir=uri("run").replace("hidden@", "hidden@no"))
    assert "Trying again" not in capsys.readouterr().err


def test_stages_on_s3(uri):
    with here(ls.Stages, dir=uri("stages")) as stages:
        run = stages.fit("first part", Toy())
        assert stages.evaluate("test", Toy) == pytest.approx(run.best.metrics)
    assert list(Folder.at(uri("stages")).entries()) == ["first part", "test"]
