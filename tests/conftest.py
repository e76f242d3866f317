import os

import pytest
import torch
from hypothesis import settings

settings.register_profile("quick", derandomize=True, max_examples=150, deadline=None, database=None)
settings.load_profile("quick")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session", autouse=True)
def no_outside_cluster():
    """Tests never join a cluster that happens to run on this machine, and report to nobody."""
    os.environ["RAY_ADDRESS"] = "local"
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    """Each test has an empty cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("LOCKSTEP_CACHE", str(folder))
    return folder


@pytest.fixture(scope="module")
def cluster():
    """A Ray with 4 CPUs for a whole module. On it, even one worker is a Ray Train worker."""
    from lockstep.cluster import session

    with session.embedded(4, 0, lambda line: None):
        yield


@pytest.fixture(scope="module")
def fit_on_three(cluster):
    """`ls.fit` on three workers that stay warm for a whole module."""
    from lockstep.cluster.launcher import Launcher
    from lockstep.fitting import start
    from lockstep.trainers.options import Options

    with Launcher(Options(workers=3, device="cpu")) as launcher:
        yield lambda trainer, **options: start(trainer, Options(workers=3, device="cpu", **options), launcher, str)
