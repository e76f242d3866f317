"""Data and run directories in an object store: a real S3 server on loopback."""

import uuid

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs
from toys import Everything, Toy, assert_same_run, fit_here, rows, stopping_at

import lockstep as ls
from lockstep.trainers import lock
from lockstep.trainers.storage import Folder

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
