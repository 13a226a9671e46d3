"""No secret, in any part of any URL or variable, reaches a log, a file or MLflow.

A secret is made of marks with awkward characters between them, so that any piece of it, however escaped, is noticed.
"""

import base64
import contextlib
import logging
import os
import sys
from pathlib import Path
from urllib.parse import quote

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests import servers
from tests.jobs.executor import LocalRun
from tests.jobs.samples import digits_job, save
from tests.pipeline import numbered
from vitrail.cluster import storage
from vitrail.cluster.ray import logging as ray_logging
from vitrail.cluster.storage import redaction
from vitrail.jobs.commands.main import main
from vitrail.jobs.output import mlflow_store

MARK = "zq7x"
VARIABLES = (
    *("AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_CONNECTION_STRING"),
    *("HF_TOKEN", "RAY_AUTH_TOKEN", "MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN"),
)
PARTS = ("me:{}@{place}", "{place}?password={}", "{place}?a=1&X-Amz-Signature={}&b=2", "{place}#token={}")
PARTS += ("{place};pwd={}", "me:{0}@{place}?sig={0}")


def secrets(awkward):
    gaps = st.lists(st.text(awkward, min_size=1, max_size=2), min_size=1, max_size=3)
    return st.builds(
        lambda start, gaps: start + MARK + "".join(gap + MARK for gap in gaps), st.sampled_from("A1"), gaps
    )


UNSPACED = secrets("/@:?#&=%+;,'\\$*[]é")
ANY = secrets("/@:?#&=%+;,'\\$*[]é \"")


def urls(schemes, place, secret=ANY):
    form = st.builds("{}://{}".format, st.sampled_from(schemes), st.sampled_from(PARTS))
    return st.builds(lambda form, secret: form.format(secret, place=place), form, secret)


SCHEMES = ("s3", "s3a", "gs", "az", "hf", "http", "https", "postgresql+psycopg2", "mysql", "ray")
SENTENCES = ("{}", "Cannot read {}: it is gone.", "url='{}', next", "({})", "s3://a/b::{}", "tracking.uri={}")


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr(redaction, "_seen", frozenset())


@settings(max_examples=300)
@given(urls(SCHEMES, "host:5000/x", UNSPACED) | urls(SCHEMES, "bucket/x", UNSPACED), st.sampled_from(SENTENCES))
@example(f"s3://KEY:{MARK}/{MARK}@bucket/x", "{}")
@example(f"https://{MARK}@host/x", "{}")
@example(f"postgresql://me:12/{MARK}@db/x", "{}")
def test_a_url_that_was_never_seen_is_redacted_in_any_sentence(url, sentence):
    assert MARK not in storage.redact(sentence.format(url))


@settings(max_examples=150)
@given(ANY, st.sampled_from(SCHEMES), st.sampled_from(PARTS), st.sampled_from([str, repr, quote]))
@example(f"{MARK};{MARK}= {MARK}", "s3", PARTS[1], str)
@example(f"{MARK}?{MARK}", "http", PARTS[0], str)
def test_a_url_that_was_taken_is_redacted_even_with_spaces_and_quotes(secret, scheme, part, echo):
    redaction._seen = frozenset()
    url = f"{scheme}://{part.format(secret, place='host/x')}"
    assert MARK not in storage.redact_url(url) + storage.redact(f"Cannot reach {url} now") + storage.redact(repr(url))
    if part == PARTS[0]:
        assert MARK not in storage.redact(f"Access denied with the password {echo(secret)}")


@given(ANY, st.sampled_from(VARIABLES), st.sampled_from([str, repr, quote]))
def test_the_value_of_a_secret_variable_is_redacted_anywhere(secret, name, echo):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(name, secret)
        assert MARK not in storage.redact(f"Invalid header value: Bearer {echo(secret)}")


@pytest.mark.parametrize(
    "text",
    [
        "s3://bucket/shard-?.tar and s3://bucket/icons/a@2x#1.png, or write to me@example.com",
        "hf://org/name@v1.0 abfs://container@account.dfs.core.windows.net/x",
        "http://127.0.0.1:5000/#/experiments/1 http://example.com:8000/a@2x.png",
        "postgresql://db:5432/mlflow?sslmode=require sqlite:////home/me/mlflow.db?timeout=30",
        '{"a":"s3://bucket","b":"me@example.com"}',
        "::".join(f"s3://bucket/{n}.tar" for n in range(100)),
    ],
)
def test_what_is_no_secret_stays(text):
    assert storage.redact(text) == text


def test_rays_log_is_redacted(tmp_path):
    with ray_logging.diverted(tmp_path / "ray.log") as log:
        log.write(f"Traceback: https://me:{MARK}@host/0.tar\n")
    assert (tmp_path / "ray.log").read_text() == "Traceback: https://host/0.tar\n"


def files_with_a_secret(*folders):
    found = (path for folder in folders for path in Path(folder).rglob("*"))
    return [path for path in found if MARK in path.name or (path.is_file() and MARK.encode() in path.read_bytes())]


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for first, split in ((0, "train"), (10, "test")):
        numbered.dataset(folder / split, [10], first=first, label=lambda number: number % 5)
    return folder


@contextlib.contextmanager
def own_logger():
    logger = logging.getLogger("vitrail")
    with pytest.MonkeyPatch.context() as patch:
        for name in ("handlers", "propagate", "level"):
            patch.setattr(logger, name, getattr(logger, name))
        yield patch


# The command's arguments, and the schemes to try there.
COMMANDS = [
    (["plan", "{job}", "output={url}"], ["s3", "http"]),
    (["plan", "{job}", "datasets.train={url}"], ["s3", "http", "nothing"]),
    (["plan", "{job}", "datasets.train={{shards: {shards}/train, labels: '{quoted}'}}"], ["s3", "http"]),
    (["plan", "{job}", "stages.pre.kind=evaluate", "stages.pre.from={url}"], ["s3", "http"]),
    (["plan", "{job}", "stages.pre.stepz={url}"], ["http"]),
    (["plan", "{job}", "tracking.uri={url}", "stages.pre.steps=0"], ["http", "postgresql"]),
    (["inspect", "{url}"], ["s3", "http"]),
    (["pack", "{url}", "{job}.packed"], ["s3", "http"]),
    (["report", "{url}"], ["s3", "http"]),
    (["export", "{url}", "{job}.exported"], ["s3", "http"]),
    (["status", "job-1", "--address", "{url}"], ["http", "ray"]),
]


@pytest.mark.parametrize(("arguments", "schemes"), COMMANDS, ids=lambda value: "-".join(value)[:40])
def test_no_command_prints_a_secret_when_it_fails(minio, shards, tmp_path, capfd, arguments, schemes):
    """The URLs name this test's own server, and so does the AWS endpoint."""
    job = save(digits_job(shards, tmp_path / "out"), tmp_path / "job.yaml")

    @settings(max_examples=8)
    @given(st.data())
    def check(data):
        redaction._seen = frozenset()
        url = data.draw(urls(schemes, server.removeprefix("http://") + "/x"))
        words = [word.format(job=job, url=url, quoted=url.replace("'", "''"), shards=shards) for word in arguments]
        with own_logger() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(sys, "argv", ["vitrail", *words])
            patch.setenv("VITRAIL_STORAGE_SECONDS", "0.2")
            main()
        printed = "".join(capfd.readouterr())
        assert MARK not in printed and "Traceback" not in printed
        assert not ended.value.code or "error" in printed.lower()

    with servers.web(lambda request: (404, b"")) as server:
        check()
    assert not files_with_a_secret(tmp_path)


def run_with_secrets(shards, folder, secret, uri, tracked):
    """A whole job that reads one dataset with a password and another with a signature."""
    password = "Basic " + base64.b64encode(f"me:{secret}".encode("latin-1")).decode()

    def answer(request):
        is_allowed = request.headers["Authorization"] == password or MARK in request.path
        return servers.file_in(shards, request) if is_allowed else (401, b"")

    with servers.web(answer) as url, pytest.MonkeyPatch.context() as patch:
        for name in VARIABLES:
            patch.setenv(name, secret)
        patch.setenv("VITRAIL_CACHE", str(folder / "cache"))
        job = digits_job(shards, folder / "out", steps=1, batch_size=2) | {"tracking": {"uri": uri}}
        job["datasets"]["train"] = url.replace("//", f"//me:{quote(secret, '')}@") + "/train/0.tar"
        scoring = {"kind": "evaluate", "from": "pre", "eval": ["test"], "predictions": True}
        job["stages"]["score"] = scoring
        return LocalRun()(job, f"datasets.test={url}/test/0.tar?sig={quote(secret)}", tracked=tracked)


def test_a_job_leaves_no_secret_in_its_log_its_output_or_the_cache(shards, tmp_path_factory, caplog):
    caplog.set_level(logging.DEBUG, "vitrail")

    @settings(max_examples=3)
    @given(secrets("/@?#&=%+; '"), urls(["https", "postgresql"], "host/mlflow"))
    def check(secret, uri):
        redaction._seen, folder = frozenset(), tmp_path_factory.mktemp("job")
        assert run_with_secrets(shards, folder, secret, uri, tracked=False)["status"] == "finished"
        assert (folder / "out/job.yaml").exists() and not files_with_a_secret(folder) and MARK not in caplog.text

    check()


def test_a_job_leaves_no_secret_in_mlflow(shards, tmp_path, caplog):
    uri = mlflow_store.sqlite_uri(tmp_path / "mlflow/mlflow.db") + f"?password={MARK}/{MARK}"
    summary = run_with_secrets(shards, tmp_path, f"{MARK}/@ {MARK}", uri, tracked=True)
    assert summary["stages"]["score"]["mlflow_run_id"].encode() in (tmp_path / "mlflow/mlflow.db").read_bytes()
    assert not files_with_a_secret(tmp_path, os.environ["VITRAIL_HOME"]) and MARK not in caplog.text
