"""Fixtures for real images and real servers. Nothing here imports Ray, MLflow or pydantic until it is used."""

import importlib.util
import os
import shutil
import tarfile
from pathlib import Path

import pytest

from tests import not_run, servers, wheels

REAL_DATA = Path(os.environ.get("VITRAIL_TEST_DATA", Path(__file__).parents[2] / "shared" / "data")).resolve()

os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
os.environ.setdefault("LIGHTLY_DID_VERSION_CHECK", "True")  # or importing it asks its makers' server
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
os.environ.setdefault("AWS_EC2_METADATA_DISABLED", "true")
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")

if importlib.util.find_spec("hypothesis"):
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
    settings.load_profile("seeded")


def pytest_configure(config):
    config.pluginmanager.register(not_run)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device: run `make gpu-check` on a machine that has one")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    """Keep the embedded MLflow store and the node's cache out of the user's own."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VITRAIL_HOME", str(tmp_path_factory.mktemp("home")))
        patch.setenv("VITRAIL_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("VITRAIL_CACHE_GB", "0")  # or a test of a failing store would soon stop reading from it
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        patch.delenv("RAY_ADDRESS", raising=False)
        yield


@pytest.fixture(scope="session", autouse=True)
def one_thread_a_worker():
    """On busy cores a worker's threads spin while they wait for each other, at several times the work's own cost."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("VITRAIL_THREADS", "1")
        yield


def real_data(name):
    if not (REAL_DATA / name).exists():
        pytest.skip("needs real images: set VITRAIL_TEST_DATA to the folder that docs/contributing.md describes")
    return REAL_DATA / name


@pytest.fixture(scope="session")
def photos():
    """One WebDataset shard of 100 full-size ImageNet photographs. Its folder may be read-only."""
    return real_data("imagenet-photos.tar")


@pytest.fixture(scope="session")
def cifar_folders(tmp_path_factory):
    """A folder with train/<class>/*.jpg (5,000) and test/<class>/*.jpg (1,000)."""
    folder = tmp_path_factory.mktemp("cifar")
    with tarfile.open(real_data("cifar10-subset.tar.gz")) as archive:
        archive.extractall(folder, filter="data")
    return next(folder.glob("**/train")).parent


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """The demo's shards: train/ has 1,400 digits and test/ has 397."""
    from vitrail.jobs.demo import write_digits

    folder = tmp_path_factory.mktemp("digits")
    write_digits(folder)
    return folder


@pytest.fixture(scope="session")
def drawn(tmp_path_factory):
    """Colour images of ten classes that the tests draw, in shards: train/ has 600, and test/ has 101."""
    from tests import drawings

    folder = tmp_path_factory.mktemp("drawn")
    drawings.write_splits(folder, {"train": 600, "test": 101})
    return folder


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A real S3 server's endpoint. The AWS variables point at it from here on."""
    with servers.minio(tmp_path_factory.mktemp("minio")) as variables, pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        yield variables["AWS_ENDPOINT_URL"]


@pytest.fixture
def bucket(minio):
    """The s3:// URL of a new, empty bucket."""
    return servers.new_bucket()


@pytest.fixture(scope="module")
def ray_cluster(tmp_path_factory):
    """An embedded Ray with 8 logical CPUs, joined by this process. Ask for `minio` first if tasks need S3."""
    from vitrail.cluster.ray.connect import connect

    with connect(None, log_file=tmp_path_factory.mktemp("ray") / "ray.log", min_cpus=8):
        yield


@pytest.fixture(scope="session")
def on_fake_cuda():
    """Calls a function in the one process where `fake_cuda.world` works, and returns its result."""
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler: run `sudo apt-get install gcc libc6-dev`")
    from tests import fake_cuda

    with fake_cuda.process() as call:
        yield call


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return wheels.build(tmp_path_factory.mktemp("wheel"))


@pytest.fixture(scope="session")
def installed(wheel, tmp_path_factory):
    """The `vitrail` command of a new environment, installed from the wheel."""
    return wheels.install(wheel, tmp_path_factory.mktemp("environment"))
