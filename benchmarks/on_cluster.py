"""The CIFAR subset through pretrain, fine-tune and few-shot, submitted to a cluster: python -m benchmarks.on_cluster

The cluster's two nodes are network namespaces of this machine, so it needs root, and `make tools` for MinIO. Data and
output lie in MinIO, behind TLS, and runs go to an MLflow server. The stages are those of jobs/cifar.yaml.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import yaml

from tests import nodes, servers, tls
from tests.conftest import REAL_DATA
from tests.mlflow_server import mlflow_server
from vitrail.cluster import storage

JOB = Path(__file__).parent / "jobs" / "cifar.yaml"
# Each stage's score, and what `small_jobs cifar` gets for it on one machine, in per cent.
EXPECTED = {"pretrain": ("test/top1", 38.0), "finetune": ("test/top1", 40.0), "fewshot": ("test/5shot", 30.7)}
TOLERANCE = 1  # another CPU rounds sums differently, and a few of the 1,000 test images then change sides


def vitrail(*arguments):
    subprocess.run([sys.executable, "-m", "vitrail.jobs", *map(str, arguments)], check=True, stdout=sys.stderr)


def write_job(folder, bucket, tracking_uri):
    """Pack the images into the bucket, and return the file of a job that reads them there."""
    with tarfile.open(REAL_DATA / "cifar10-subset.tar.gz") as archive:
        archive.extractall(folder / "images", filter="data")
    vitrail("pack", next(folder.glob("images/**/train")).parent, f"{bucket}/cifar")
    job = yaml.safe_load(JOB.read_text().replace("data/cifar/", f"{bucket}/cifar/"))
    del job["datasets"]["photos"], job["stages"]["photos"]
    job |= {"output": f"{bucket}/run", "tracking": {"uri": tracking_uri}}
    (folder / "job.yaml").write_text(yaml.safe_dump(job, sort_keys=False))
    return folder / "job.yaml"


def run(folder):
    """Return each stage's score in per cent, as the summary has it and as MLflow has it."""
    from mlflow import MlflowClient

    os.environ["VITRAIL_HOME"] = str(folder / "home")
    with (
        nodes.cluster(isolated=True, dashboard=True, start=False) as cluster,
        servers.minio(folder / "s3", cluster.host, tls.certificate(folder / "tls", cluster.host)) as aws_variables,
        mlflow_server(folder / "mlflow", host=cluster.host) as tracking_uri,
    ):
        cluster.add_node(env=aws_variables)
        cluster.add_node()  # its worker gets the keys from the driver
        os.environ.update(aws_variables | cluster.env)
        bucket = servers.new_bucket()
        vitrail("submit", write_job(folder, bucket, tracking_uri), "--address", cluster.url, "--wait")

        stages = json.loads(storage.read(f"{bucket}/run/summary.json"))["stages"]
        scores = {}
        for name, (metric, _) in EXPECTED.items():
            tracked = MlflowClient(tracking_uri).get_run(stages[name]["mlflow_run_id"]).data.metrics
            scores[name] = 100 * stages[name]["metrics"][metric], 100 * tracked[metric]
        return scores


def main():
    if not nodes.can_isolate():
        sys.exit("This needs root and iproute2, to make network namespaces.")
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        scores = run(Path(folder))
    print("| Stage | Score | In the summary | In MLflow | On one machine |\n|---|---|--:|--:|--:|")
    missed = []
    for name, (metric, expected) in EXPECTED.items():
        print(f"| {name} | {metric} | {scores[name][0]:.1f} | {scores[name][1]:.1f} | {expected:.1f} |")
        if any(abs(score - expected) > TOLERANCE for score in scores[name]):
            missed.append(f"{name} is more than {TOLERANCE} point from {expected}.")
    print(f"\nIt took {time.monotonic() - started:.0f} s.")
    sys.exit("\n".join(missed) or 0)


if __name__ == "__main__":
    main()
