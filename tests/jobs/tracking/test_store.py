"""What is settled about a tracking store before MLflow is imported."""

import contextlib

import pytest
from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.model_registry.dbmodels.models import SqlRegisteredModel

from tests.jobs.test_submission import job
from vitrail.errors import UserError
from vitrail.jobs.tracking.client import open_client

NAMES = ("team-vit", "a b", "it's", "a.b.c", ".vit", "模型", "x" * 256, "team/vit", "vit:1", ".", "..", "..vit", " ")


@pytest.mark.parametrize("name", NAMES, ids=lambda name: f"{name:.8}-{len(name)}")
def test_a_job_loads_if_and_only_if_the_registry_takes_its_models_name(first_use, name):
    try:
        MlflowClient(first_use.uri, first_use.uri).create_registered_model(name)
        outcome = contextlib.nullcontext()
    except MlflowException:
        outcome = pytest.raises(UserError, match=r"stages\.s\.register")
    with outcome:
        job(f'stages.s.register="{name}"')


def test_a_name_that_only_sqlite_would_take_is_refused():
    with pytest.raises(UserError, match="up to 256 characters"):
        job(f"stages.s.register={'x' * (SqlRegisteredModel.name.type.length + 1)}")


def test_databricks_wants_a_path_for_an_experiment_and_three_parts_for_a_model(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "databricks://profile")
    with pytest.raises(UserError, match=r"tracking\.experiment: .* such as /Shared/vitrail"):
        job()
    with pytest.raises(UserError, match=r"<catalog>\.<schema>\.<model>"):
        job("tracking.experiment=/Shared/j", "stages.s.register=vit")
    job("tracking.experiment=/Shared/j", "stages.s.register=main.vision.vit")
    monkeypatch.setenv("MLFLOW_REGISTRY_URI", "databricks")
    job("tracking.experiment=/Shared/j", "stages.s.register=vit")


def test_sagemaker_without_its_plug_in_names_it():
    with pytest.raises(MlflowException, match="pip install sagemaker-mlflow"):
        open_client("arn:aws:sagemaker:us-east-1:000000000000:mlflow-tracking-server/t")
