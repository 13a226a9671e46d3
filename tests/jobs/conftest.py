import itertools

import pytest


@pytest.fixture(scope="session")
def cifar(tmp_path_factory, cifar_folders):
    """Real colour images in shards: train/ has 600, and test/ has 101."""
    from vitrail.pipeline.pack.writer import write_shards

    folder = tmp_path_factory.mktemp("cifar-shards")
    for split, count in {"train": 600, "test": 101}.items():
        classes = sorted((cifar_folders / split).iterdir())
        rounds = zip(*(sorted(each.iterdir()) for each in classes), strict=False)
        files = itertools.islice(((label, file) for row in rounds for label, file in enumerate(row)), count)
        samples = [(f"{i:04d}", file.read_bytes(), "jpg", label) for i, (label, file) in enumerate(files)]
        write_shards(samples, str(folder / split), [each.name for each in classes], shard_samples=250)
    return folder


@pytest.fixture
def local_run():
    """`jobs.run` with the real driver and loop, but no Ray and no MLflow, which take seconds to start."""
    from tests.jobs.executor import LocalRun

    return LocalRun()
