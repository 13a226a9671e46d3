"""A job on S3 and an MLflow server, with every fault that it should outlive, and what each costs."""

import collections
import contextlib
import random
import re
import statistics
import time

import psutil

from tests import servers
from tests.jobs.driver import Driver, saved_step
from tests.jobs.samples import augmented_job, save
from tests.mlflow_server import mlflow_server
from tests.nodes import is_alive
from tests.outputs import data_files
from tests.proxy import proxy
from vitrail.cluster import storage
from vitrail.jobs.output.summary import Summary
from vitrail.model.training import checkpoint_store

STALL_SECONDS, STEP_SECONDS, LONGEST_OUTAGE = 12, 0.4, 180
SHARES = {"kill": 32, "freeze": 24, "sigterm": 8, "s3_errors": 9, "s3_freeze": 9, "damage": 9, "mlflow_down": 9}


def chaos_job(drawn, output, steps):
    settings = {"steps": steps, "batch_size": 8, "dropout": 0.1, "checkpoint_every": 5}
    job = augmented_job(drawn, output, loss="tests.jobs.networks:paced_loss", **settings)
    return job | {"workers": 2, "stall_seconds": STALL_SECONDS, "resources": {"readers": 1, "buffer_mb": 1}}


def with_dino(job, steps):
    """Add a second stage, `dino`, with iBOT and KoLeo."""
    sizes = {"local_crops": 2, "prototypes": 48, "heads_first_steps": 0, "momentum": 0.99}
    objective = {"factory": "tests.jobs.paced_dino:PacedDino", **sizes}
    shared = ("kind", "model", "train", "resolution", "batch_size", "checkpoint_every", "log_every")
    dino = {key: job["stages"]["pre"][key] for key in shared}
    dino |= {"objective": objective, "parallel": "fsdp", "steps": steps}
    return job | {"stages": job["stages"] | {"dino": dino}}


class Chaos(contextlib.ExitStack):
    def __init__(self, job, drawn, folder, minio, bucket, seed=0):
        super().__init__()
        self.dice, self.folder, self.output = random.Random(seed), folder, f"{bucket}/run"
        self.lost, self.drivers = collections.defaultdict(list), []
        self.s3 = self.enter_context(proxy(minio))
        self.mlflow, self.port = self.enter_context(contextlib.ExitStack()), servers.free_port()
        uri = self.mlflow.enter_context(mlflow_server(folder / "mlflow", self.port))
        for split in ("train", "test"):
            for shard in (drawn / split).glob("*.tar"):
                storage.write(f"{bucket}/{split}/{shard.name}", shard.read_bytes())
        datasets = {split: f"{bucket}/{split}" for split in ("train", "test")}
        job = job | {"output": self.output, "datasets": datasets, "tracking": {"uri": uri}}
        self.file, self.pace = save(job, folder / "job.yaml"), folder / "pace"
        self.paces, self.stage = {"pre": self.pace, "dino": folder / "pace-dino"}, "pre"
        for pace in self.paces.values():
            pace.write_text(str(STEP_SECONDS))
        self.run_the_command()
        self.time_steps()

    def go_on_to(self, stage):
        """Let the stage that runs end at full speed, and aim at another from here on."""
        self.paces[self.stage].write_text("0")
        self.stage = stage
        servers.wait_for(lambda: self.saved_step() or self.driver.process.poll() is not None, stage, 900, 1)
        self.time_steps()

    def saved_step(self):
        return saved_step(self.output, self.stage)

    def time_steps(self):
        (before, first), (self.at, self.step) = self.checkpoints(3), self.checkpoints(8)
        self.step_seconds = (self.at - before) / (self.step - first)

    @property
    def driver(self):
        return self.drivers[-1]

    def run_the_command(self):
        variables = {"AWS_ENDPOINT_URL": self.s3.url, "VITRAIL_TEST_PACE": str(self.pace)}
        self.drivers.append(self.enter_context(Driver(self.file, **variables)))

    def checkpoints(self, count):
        """The time and the step at which so many more have been saved."""
        for _ in range(count):
            before = self.saved_step()
            self.driver.wait_until(lambda before=before: self.saved_step() > before, "a checkpoint", pause=0.25)
        return time.monotonic(), self.saved_step()

    def inflict(self, kind, *arguments):
        """What a fault costs is the time from the checkpoint before it to the second after it, less their steps'."""
        time.sleep(self.dice.uniform(0, 5 * STEP_SECONDS))
        label = getattr(self, kind)(*arguments) or kind
        at, step = self.checkpoints(2)
        self.lost[label].append(at - self.at - (step - self.step) * self.step_seconds)
        self.at, self.step = at, step
        print(
            f"{time.strftime('%X')} {label} {arguments}: {self.lost[label][-1]:.0f} s lost, at step {step}", flush=True
        )

    def random_faults(self, count):
        """Faults in random order. Most outages are short, and the first of each of S3's is the longest."""
        kinds, seen = self.dice.sample(list(SHARES), count, counts=SHARES.values()), set()
        for kind in kinds:
            seconds = 2 * (LONGEST_OUTAGE / 2) ** (self.dice.random() ** 2)
            seconds = LONGEST_OUTAGE if kind.startswith("s3") and kind not in seen else seconds
            yield (kind, round(seconds)) if kind.startswith(("s3", "mlflow")) else (kind,)
            seen.add(kind)

    def victim(self, role):
        roles = self.driver.roles()
        role = role or self.dice.choice(sorted(roles))
        return role, self.dice.choice(roles[role])

    def kill(self, role=None):
        role, process = self.victim(role)
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
        if role == "driver":
            self.driver.process.wait()
            self.run_the_command()
        return f"kill: {role}"

    def freeze(self, role=None):
        role, process = self.victim(role)
        before, started = len(self.driver.log), time.monotonic()
        with contextlib.suppress(psutil.NoSuchProcess):
            process.suspend()
            if role in ("driver", "other"):  # nothing is above the driver, and its watching shell holds nothing up
                time.sleep(1.5 * STALL_SECONDS)
                process.resume()
            else:
                name = "copies to MLflow" if role == "MLflow's client" else f"process {process.pid}"
                self.driver.wait_until(lambda: name in self.driver.log[before:] or not is_alive(process), "its name")
                assert time.monotonic() - started < STALL_SECONDS
                self.driver.wait_until(lambda: not is_alive(process), "its end", pause=0.2)
                assert time.monotonic() - started < STALL_SECONDS + 20
        return f"freeze: {role}"

    def sigterm(self):
        self.driver.terminate_everything()
        self.driver.finish(status=1)
        assert f"Saved a checkpoint at step {self.saved_step()}." in self.driver.log
        summary = Summary.open(self.output).snapshot()
        assert all(
            (each["status"], each["stopped"]) == ("pending", True) for each in (summary, summary["stages"][self.stage])
        )
        self.run_the_command()

    def s3_errors(self, seconds):
        self.outage("error", self.dice.choice([500, 503]), seconds)

    def s3_freeze(self, seconds):
        self.outage("frozen", True, seconds)

    def outage(self, name, value, seconds):
        before = len(self.driver.log)
        setattr(self.s3, name, value)
        time.sleep(min(seconds, 60))
        assert seconds < 60 or re.search("the storage at s3://|storage has failed", self.driver.log[before:])
        time.sleep(max(0, seconds - 60))
        setattr(self.s3, name, None)
        self.lost["(the S3 outages themselves)"].append(seconds)

    def damage(self):
        """And kill a worker, so that the checkpoint is needed."""
        frozen, before = self.driver.freeze(), len(self.driver.log)
        time.sleep(0.5)  # for a request that is under way
        newest = checkpoint_store.latest(f"{self.output}/stages/{self.stage}/1/checkpoints")
        file = self.dice.choice([*data_files(newest), f"{newest.location}/{checkpoint_store.MARKER}"])
        data = bytearray(storage.read(file))
        place = self.dice.randrange(len(data))
        data[place] ^= 1 << self.dice.randrange(8)
        storage.write(file, bytes(data if self.dice.random() < 0.7 else data[:place]))
        for worker in self.driver.workers():
            worker.kill()
        self.driver.thaw(frozen)
        self.driver.wait_until(lambda: "Resuming" in self.driver.log[before:], "the restart")
        assert f"{newest.location} is damaged" in self.driver.log[before:]

    def mlflow_down(self, seconds):
        self.mlflow.close()
        time.sleep(seconds)
        self.mlflow.enter_context(mlflow_server(self.folder / "mlflow", self.port))

    def finish(self):
        self.paces[self.stage].write_text("0")
        self.driver.process.wait(1800)
        self.driver.finish()
        assert not [driver for driver in self.drivers if "Traceback" in driver.log]
        servers.wait_for(lambda: not self.processes(), "every process to end", 10)
        return Summary.open(self.output).snapshot()

    def processes(self):
        """Of any of the commands, even those whose parents are gone."""
        every = psutil.process_iter(["environ"], ad_value={})
        ours = (each for each in every if (each.info["environ"] or {}).get("VITRAIL_TEST_PACE") == str(self.pace))
        return {*filter(is_alive, ours), *(process for driver in self.drivers for process in driver.family())}

    def report(self):
        rows = (
            f"| {kind} | {len(each)} | {statistics.fmean(each):.0f} | {max(each):.0f} |"
            for kind, each in sorted(self.lost.items())
        )
        return "\n".join(["| Fault | Times | Mean seconds lost | Most |", "|---|--:|--:|--:|", *rows])
