"""The options for GPUs, from a job file to the task and the stage's identity."""

import pytest

from tests.jobs.samples import digits_job, trial_of
from vitrail.errors import UserError
from vitrail.jobs.driver.identity import differences, identify


def trial_with(digits, **keys):
    return trial_of(digits_job(digits, "/unused", **{"parallel": "fsdp"} | keys))


@pytest.mark.parametrize(
    ("key", "counts"),
    [("bf16_residual", True), ("bf16_gather", True), ("cuda_graphs", False), ("deterministic", False)],
)
def test_an_option_is_off_by_default_and_in_the_identity_only_if_it_can_change_the_result(digits, key, counts):
    off, on = trial_with(digits), trial_with(digits, **{key: True})
    assert (getattr(off.task.execution, key), getattr(on.task.execution, key)) == (False, True)
    changed = differences(*(identify(trial.settings, trial.task) for trial in (off, on)))
    assert changed == ({key: (None, True)} if counts else {})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bf16_gather": True, "precision": "fp32"}, "`bf16_gather` is for a stage in bf16"),
        ({"bf16_residual": True, "precision": "fp32"}, "bf16_residual.* fp32"),
        ({"bf16_gather": True, "parallel": "ddp"}, "ddp gathers nothing"),
        ({"cuda_graphs": True, "activation_checkpointing": True}, "does not go with"),
    ],
)
def test_an_option_that_could_not_act_is_refused(digits, keys, message):
    with pytest.raises(UserError, match=f"pre.*{message}"):
        trial_with(digits, **keys)
