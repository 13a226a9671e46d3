"""Epochs of photographs from MinIO with 30 ms added, beside a local disk: python -m benchmarks.cache [--quick]

One reader in this process, with no Ray, so that the rows differ only in where the bytes come from.
"""

import argparse
import contextlib
import os
import shutil
import tempfile
import time
from pathlib import Path

from benchmarks import shards
from benchmarks.compare import Row, alternate, publish
from tests import servers
from tests.proxy import proxy
from vitrail.pipeline.loading.local import read

BATCH_SIZE = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="three rounds on little data")
    steps, rounds = (12, 3) if parser.parse_args().quick else (60, 5)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(stack.enter_context(servers.minio(folder / "minio")), VITRAIL_CACHE=str(folder / "cache"))
        images = shards.images_in(shards.PHOTOS)
        local, remote = (shards.repeated(images, steps * BATCH_SIZE, at) for at in (folder / "a", servers.new_bucket()))
        network = stack.enter_context(proxy(os.environ["AWS_ENDPOINT_URL"], delay=0.03))
        os.environ["AWS_ENDPOINT_URL"] = network.url
        requests = {}

        def epoch(name, index, number, gigabytes):
            def measure():
                os.environ["VITRAIL_CACHE_GB"] = str(gigabytes)
                if number == 1:
                    shutil.rmtree(folder / "cache/shards", ignore_errors=True)
                sampler, first = shards.training_sampler(index, BATCH_SIZE, 224), (number - 1) * steps + 1
                network.counts.clear()
                began = time.perf_counter()
                count = sum(len(batch.ids) for batch in read(sampler, range(first, first + steps), range(BATCH_SIZE)))
                requests[name] = network.counts["requests"]
                return count / (time.perf_counter() - began)

            return name, measure

        contenders = dict(
            epoch(*each)
            for each in [
                ("local", local, 1, 0),
                ("no cache", remote, 1, 0),
                ("first epoch", remote, 1, 10),
                ("second epoch", remote, 2, 10),
            ]
        )
        contenders["no cache"]()  # the client's start, and the copy of the index
        rates = alternate(contenders, rounds)
    targets = {"no cache": None, "first epoch": 0.85, "second epoch": 0.95}
    rows = [
        Row(f"From S3, {name}", "a local disk", rates[name], rates["local"], "images/s", targets[name])
        for name in targets
    ]
    later, first = requests["second epoch"], requests["first epoch"]
    publish("cache", [*rows, Row("Second epoch", "the first", later, first, "requests", 0.01, higher_is_better=False)])


if __name__ == "__main__":
    main()
