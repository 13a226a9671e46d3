"""Stops the jobs of a head that is about to go, each at a checkpoint: `python -m vitrail.jobs.submission.evict`.

Kubernetes signals only a pod's first process, and Ray passes nothing on to drivers. The drivers are signalled directly,
because KubeRay takes a job that was stopped through Ray for complete, and would not resume it.
"""

import sys
from contextlib import suppress

import psutil

from vitrail.cluster.jobs_api import JobsApi
from vitrail.cluster.ray.entrypoint import STOP_SECONDS
from vitrail.jobs.submission.send import is_this_machine


def evict(address: str = "http://127.0.0.1:8265") -> None:
    """Send SIGTERM to the drivers that run on this machine, and wait for them to save and exit."""
    drivers = []
    for host, pid in JobsApi(address).drivers():
        if is_this_machine(host):
            with suppress(psutil.NoSuchProcess):
                drivers.append(psutil.Process(pid))
                drivers[-1].terminate()
    psutil.wait_procs(drivers, STOP_SECONDS)


if __name__ == "__main__":
    evict(*sys.argv[1:])
