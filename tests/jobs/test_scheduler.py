from types import SimpleNamespace

import pytest

from tests.jobs.samples import digits_job
from vitrail.cluster import resources
from vitrail.cluster.errors import RunError
from vitrail.jobs.driver.scheduler import Scheduler
from vitrail.jobs.driver.stopping import Stop
from vitrail.jobs.driver.supervisor import Supervisor
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.task import WorkersLost


def test_trials_side_by_side_share_max_restarts(monkeypatch, tmp_path, caplog):
    def lose(*_):
        raise WorkersLost("worker 0 or its node died")

    monkeypatch.setattr(resources, "grant", lambda *_, **__: SimpleNamespace(room=2))
    monkeypatch.setattr(Supervisor, "_staffed", lose)
    request = resources.Request(1, 1)

    def work(supervisor, groups):
        supervisor.perform("trial", request, lambda: "a task", print, groups)

    job = load_job(digits_job(tmp_path, tmp_path) | {"max_restarts": 3})
    with pytest.raises(RunError, match=r"max_restarts \(3\) is used up"):
        Scheduler(job, None, Stop()).run([(request, work)] * 2, lambda: None)
    assert caplog.text.count("Restart") == 3
