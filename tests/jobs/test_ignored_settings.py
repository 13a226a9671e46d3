"""What would be accepted and then have no effect is refused."""

import pytest

from tests.jobs.samples import digits_job
from vitrail.errors import UserError
from vitrail.jobs.settings.jobfile import load_datasets, load_job


@pytest.fixture
def job(tmp_path):
    return digits_job(tmp_path, tmp_path / "out")


@pytest.mark.parametrize(
    "uri", ["wandb://x", "localhost:5000", "./mlruns", "sqlite://a.db", "s3://b/runs", "http:host"]
)
def test_a_store_that_mlflow_cannot_use(job, uri, monkeypatch):
    with pytest.raises(UserError, match=r"tracking\.uri: MLflow cannot keep runs in"):
        load_job(job, [f"tracking.uri={uri}"])
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    with pytest.raises(UserError, match="MLFLOW_TRACKING_URI: MLflow cannot keep runs in"):
        load_job(job)


@pytest.mark.parametrize("uri", ["https://host/mlflow", "sqlite:///a.db", "mysql+pymysql://db/runs", "arn:aws:x"])
def test_a_store_that_it_can(job, uri):
    assert load_job(job, [f"tracking.uri={uri}"]).tracking.uri.startswith(uri[:7])


def test_a_server_that_the_client_could_never_reach(job, local_run):
    with pytest.raises(UserError, match="cannot send a URL's query"):
        local_run(job, "tracking.uri=http://127.0.0.1:1/?token=a", tracked=True)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["stages.pre.seed=1", "seed=2"], "every stage has its own `seed`"),
        (["stages.pre.sweep.seed=[1, 2]", "seed=2"], "every stage has its own `seed`"),
        (["stages.pre.workers=1", "workers=2"], "every stage has its own `workers`"),
        (["datasets.trian=/data/new"], "no dataset `trian`.*Did you mean `train`"),
        (["resources={device: cpu, accelerator: H100}"], "resources.device is cpu"),
    ],
)
def test_an_override_or_a_key_with_no_effect(job, overrides, message):
    with pytest.raises(UserError, match=message):
        load_job(job, overrides)


def test_a_dataset_may_be_added_for_a_stage(job):
    assert "more" in load_job(job, ["datasets.more=/data/new", "stages.pre.eval=[more]", "seed=2"]).datasets


def test_a_report_reads_the_data_of_a_saved_job_that_is_now_refused(job, tmp_path):
    saved = load_job(job).resolved | {"tracking": {"uri": "wandb://x"}}
    assert load_datasets(saved, str(tmp_path)).datasets == load_job(job).datasets
