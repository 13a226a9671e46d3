"""Epochs of photographs from MinIO with 30 ms added, beside a local disk: python -m benchmarks.cache [--quick]

One reader in this process, with no Ray, so that the rows differ only in where the bytes come from. Rates are
per second of its own CPU time, since a stream hides one reader's waits behind the others.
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
from vitrail.pipeline.sampling import order

BATCH_SIZE = 64


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="three rounds on little data")
    groups, rounds = (1, 3) if parser.parse_args().quick else (3, 5)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(stack.enter_context(servers.minio(folder / "minio")), VITRAIL_CACHE=str(folder / "cache"))
        images = shards.images_in(shards.PHOTOS)
        mean = sum(map(len, images)) / len(images)
        steps = groups * order.default_read_run(shards.IMAGENET_SAMPLES, mean, BATCH_SIZE, class_sorted=False)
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
                began = time.process_time()
                count = sum(len(batch.ids) for batch in read(sampler, range(first, first + steps), range(BATCH_SIZE)))
                requests[name] = network.counts["requests"]
                return count / (time.process_time() - began)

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
    local_rate, unit = rates.pop("local"), "images/CPU-s"
    rows = [Row(f"From S3, {name}", "a local disk", rate, local_rate, unit, None) for name, rate in rates.items()]
    later, first = requests["second epoch"], requests["first epoch"]
    publish("cache", [*rows, Row("Second epoch", "the first", later, first, "requests", 0.01, higher_is_better=False)])


if __name__ == "__main__":
    main()
