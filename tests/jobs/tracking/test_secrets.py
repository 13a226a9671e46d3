"""A tracking URI's password reaches its server, and nothing else."""

import base64
import re

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

from tests.jobs.test_submission import job, web_server
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.output import mlflow_store
from vitrail.jobs.output.summary import Summary
from vitrail.jobs.settings.jobfile import dump_job
from vitrail.jobs.submission import send
from vitrail.jobs.tracking import copier
from vitrail.jobs.tracking.runs import Runs

WORD = r"Zq[0-9]{4}"  # any piece of a password can be found by this
PASSWORDS = st.from_regex(rf"([0-9]{{2}}/)?{WORD}([/@?#:&+ ]{WORD}){{0,9}}", fullmatch=True)
FORMS = st.sampled_from(["http://ann:{}@HOST", "http://ann:{}@HOST/mlflow", "http://HOST/?password={}"])


@pytest.fixture(scope="module")
def failing():
    """A server that answers 500, and the credentials that it was sent."""
    heard = []
    with (
        web_server(lambda sent: heard.append(sent["Authorization"]) or 500, b"") as host,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
        yield host, heard


@settings(max_examples=25, phases=[Phase.generate])
@given(form=FORMS, password=PASSWORDS)
def test_no_piece_of_a_password_is_saved_or_said(failing, tmp_path_factory, form, password):
    host, heard = failing
    heard.clear()
    uri, folder = form.replace("HOST", host).format(password), tmp_path_factory.mktemp("out")
    loaded = job(f'tracking.uri="{uri}"')
    used = mlflow_store.tracking_uri(loaded.tracking.uri)
    summary = Summary.begin(str(folder), "j", {}, used, "e")
    with pytest.raises(Exception, match=r"500|cannot send a URL's query") as failure:
        Runs(str(folder), used, "e", lambda **_: None).update(summary.snapshot())
    with pytest.raises(UserError, match="has credentials") as refusal:
        send.submit(loaded, host)
    with pytest.raises(UserError, match="should be a mapping") as mistake:
        job(f'tracking="{uri}"')
    texts = [dump_job(loaded), (folder / "summary.json").read_text(), *map(storage.redact, loaded.arguments)]
    texts += [copier._cause(failure.value), str(refusal.value), str(mistake.value)]
    assert [text for text in texts if re.search(WORD, text)] == []
    if "ann:" in form:
        assert summary.snapshot()["tracking"]["uri"] == form.replace("ann:{}@HOST", host)
        assert heard == ["Basic " + base64.b64encode(f"ann:{password}".encode()).decode()]
    else:
        assert heard == []


def test_an_at_sign_in_a_servers_path_is_no_password():
    uri = "https://hub.example.org:8443/user/ann@example.org/proxy/5000"
    assert mlflow_store.tracking_uri(uri) == uri
