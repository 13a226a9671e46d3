import base64
import io
import json
import os
import shutil
import subprocess
import sys

import mlflow
import numpy as np
import pandas
import pytest
import torch
from mlflow.pyfunc import scoring_server
from PIL import Image

from tests.jobs.tracking.test_runs import copy, run_of
from tests.outputs import Output
from vitrail.jobs.output.summary import Summary
from vitrail.jobs.tracking import runs
from vitrail.model import create
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import save_weights

pytestmark = pytest.mark.usefixtures("keep_working_folder")

NAMES = ("cat", "dog", "émeu")


def finish(output, folder):
    """Give a trial weights of its own, and return the network."""
    network = create("ViT-Ti/4", classes=3, resolution=8, width=16, depth=1, heads=2, mlp=16).eval()
    torch.nn.init.normal_(network.head.weight)
    save_weights(f"{folder}/weights", Card(network.architecture, class_names=NAMES), network.state_dict())
    output.end(folder, weights=f"{folder}/weights")
    return network


def png(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def assert_served(model, files, expected):
    """In each form of request that MLflow's model server knows."""
    texts = [base64.b64encode(file).decode() for file in files]
    rows = [{"image": text} for text in texts]
    split = {"columns": ["image"], "data": [[text] for text in texts]}
    forms = [{"inputs": texts}, {"instances": texts}, {"dataframe_split": split}, {"dataframe_records": rows}]
    requests = [(json.dumps(form), "application/json") for form in forms] + [("\n".join(["image", *texts]), "text/csv")]
    for request in requests:
        served = scoring_server.invocations(*request, model, model.metadata.get_input_schema())
        np.testing.assert_allclose(pandas.DataFrame(json.loads(served.response)["predictions"]), expected, atol=1e-6)


def test_the_winner_of_a_sweep_is_registered_once_and_predicts(bucket, server, experiment, tmp_path):
    output, client = (
        Output(f"{bucket}/out", {"tune": "finetune"}, server, experiment),
        mlflow.MlflowClient(server, server),
    )
    folders = [output.start("tune", i, {"lr": i}, log_model=True, register=experiment) for i in range(2)]
    network, _ = (finish(output, folder) for folder in folders)
    output.end("tune", selected="lr=0")
    copy(output)
    winner = run_of(client, output, folders[0]).info
    for tag in ("vitrail.model_uri", "vitrail.registered"):  # as if it had died before noting them
        client.delete_tag(winner.run_id, tag)
    copy(output)
    [version] = client.search_model_versions(f"name = '{experiment}'")
    assert version.run_id == winner.run_id
    assert [output.entry(folder).get("registered") for folder in folders] == [f"{experiment}/1", None]
    assert [model.status for model in client.search_logged_models([winner.experiment_id])] == ["READY", "READY"]
    assert len(client.get_run(winner.run_id).outputs.model_outputs) == 1

    # Loaded in a process that has no Vitrail but the model's own copy.
    pixels = np.random.default_rng(0).integers(256, size=(2, 8, 8, 3), dtype=np.uint8)
    np.save(tmp_path / "images.npy", pixels)
    script = (
        "import mlflow, numpy, sys\n"
        f"model = mlflow.pyfunc.load_model('models:/{experiment}/1', dst_path='.')\n"
        "model.predict(numpy.load('images.npy')).to_csv('found.csv', index=False)\n"
        "print(sys.modules['vitrail.model.families.vit.network'].__file__)"
    )
    environment = os.environ | {"MLFLOW_TRACKING_URI": server}
    used = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert os.path.join(tmp_path, used.strip()).startswith(str(tmp_path))
    found = pandas.read_csv(tmp_path / "found.csv")
    expected = network(torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1).softmax(1).detach()
    assert tuple(found.columns) == NAMES
    np.testing.assert_allclose(found.to_numpy(), expected, atol=1e-5)
    assert not [path for path in tmp_path.rglob("*") if path.suffix in (".pkl", ".pt", ".pth")]


def test_a_model_takes_files_text_frames_and_arrays(first_use, experiment, tmp_path, monkeypatch):
    output = Output(tmp_path / "out", {"pretrain": "pretrain"}, first_use.uri, experiment)
    finish(output, output.start("pretrain", register=experiment))
    copy(output)
    uri = run_of(mlflow.MlflowClient(output.uri), output, "pretrain").data.tags["vitrail.model_uri"]
    monkeypatch.setenv("MLFLOW_TRACKING_URI", output.uri)
    monkeypatch.setattr(sys, "path", sys.path[:])
    model = mlflow.pyfunc.load_model(uri)

    arrays = list(np.random.default_rng(0).integers(256, size=(35, 20, 12, 3), dtype=np.uint8))
    files = [png(array) for array in arrays]
    expected = model.predict(files)
    assert expected.shape == (35, 3) and not np.allclose(expected.iloc[0], expected.iloc[34])
    for same in (arrays, pandas.DataFrame({"image": files}), [base64.encodebytes(file).decode() for file in files]):
        pandas.testing.assert_frame_equal(model.predict(same), expected)
    assert model.metadata.get_output_schema().inputs[0].shape == (-1, 3)
    assert model.predict(model.input_example).shape == (1, 3)
    example = mlflow.models.convert_input_example_to_serving_input(model.input_example)
    assert scoring_server.invocations(example, "application/json", model, None).status == 200
    assert_served(model, files[:2], expected[:2])
    for wrong in (b"not an image", "photo.png", np.zeros((8, 8, 3))):
        with pytest.raises(Exception, match=r"^Image 1: "):
            model.predict([files[0], wrong])

    # A copy of the output adds no version. Its model is packed as for Unity Catalog, which wants a schema of inputs.
    output.location = str(shutil.copytree(output.location, tmp_path / "copy"))
    output.summary = Summary.open(output.location)
    monkeypatch.setattr(runs, "uses_unity_catalog", lambda _: True)
    copy(output)
    tags = run_of(client := mlflow.MlflowClient(output.uri, output.uri), output, "pretrain").data.tags
    assert (tags["vitrail.registered"], len(client.search_model_versions(f"name = '{experiment}'"))) == (
        f"{experiment}/1",
        1,
    )
    model = mlflow.pyfunc.load_model(tags["vitrail.model_uri"])
    assert model.metadata.get_input_schema().input_types() == [mlflow.types.DataType.string]
    pandas.testing.assert_frame_equal(model.predict(files), expected)
    assert_served(model, files[:2], expected[:2])
