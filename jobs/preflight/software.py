"""Judging the nodes' facts: package versions, NVIDIA's driver, the compiler and shared memory."""

from collections.abc import Mapping, Sequence

from vitrail.cluster.ray.agents import Machine
from vitrail.jobs.preflight.checks import Check, Finding, by_node, combined, listed
from vitrail.jobs.preflight.facts import Facts
from vitrail.model.training.cards import explain_missing_kernels, has_kernels_for

# Workers run these, so another version changes a result, or fails on what the driver has pickled.
DECISIVE = (
    *("vitrail", "torch", "ray", "numpy", "pyarrow", "pillow", "turbojpeg", "cykooz-resizer"),
    *("timm", "transformers", "safetensors", "fsspec", "s3fs"),
)
OLDEST_DRIVER = {11: 450, 12: 525, 13: 580}  # for each major version of CUDA
NCCL_SHARED_BYTES = 2**30  # what NVIDIA asks of a container


def versions(own: Facts, others: Mapping[str, Facts]) -> Check:
    """Compare each node's packages with the driver's. A build such as `+cpu` does not count: a head needs no CUDA."""
    ours = _public(own["packages"])
    findings: dict[str, Finding] = {}
    for node, facts in others.items():
        theirs = _public(facts["packages"])
        decisive = [name for name in DECISIVE if theirs.get(name) != ours.get(name)]
        rest = [name for name in sorted(theirs.keys() & ours.keys()) if theirs[name] != ours[name]]
        if names := decisive or rest:
            text = listed(f"{name} {theirs.get(name, 'missing')} (here {ours.get(name, 'missing')})" for name in names)
            findings[node] = "failed" if decisive else "warning", f"{text}."
    if findings:
        remedy = "Give every node one image, or install each with `pip install -c constraints.txt`."
        return combined("versions", [*by_node(findings), ("warning", remedy)])
    chief = ", ".join(f"{name} {own['packages'].get(name, 'missing')}" for name in ("python", "torch", "ray", "numpy"))
    return Check("versions", "ok", f"{chief}{', alike on every node' if others else ''}.")


def _public(packages: Mapping[str, str]) -> dict[str, str]:
    return {name: version.partition("+")[0] for name, version in packages.items()}


def driver(machines: Sequence[Machine], facts: Mapping[str, Facts]) -> Check:
    """Check NVIDIA's driver on every node."""
    return combined("driver", by_node({machine.name: driver_of(machine, facts[machine.name]) for machine in machines}))


def driver_of(machine: Machine, facts: Facts) -> Finding:
    """Return a finding on whether a node's NVIDIA driver and cards suit its build of torch."""
    torch = f"torch {facts['packages'].get('torch', '(missing)')}"
    major = int((facts["torch_cuda"] or "0").partition(".")[0])
    needed = f"NVIDIA driver {OLDEST_DRIVER[major]} or later" if major in OLDEST_DRIVER else f"a CUDA {major} driver"
    has = f"driver {facts['driver']}" if facts["driver"] else "the driver"
    if not machine.node.resources.get("GPU"):
        if facts["driver"] and machine.node.resources.get("CPU"):
            return "warning", f"{has} is loaded, but Ray has no GPU. See CUDA_VISIBLE_DEVICES and `--num-gpus`."
        return "skipped", f"no GPU. On one, {torch} {f'needs {needed}' if major else 'would need a CUDA build'}."
    if not major:
        return "failed", f"{torch} is not built for CUDA. Install a CUDA build, or set resources.device=cpu."
    if not facts["driver_cuda"]:
        return "failed", (
            f"libcuda.so.1 does not load. Install {needed}. In a container, use NVIDIA's runtime; on GKE, also put "
            "/usr/local/nvidia/lib64 on LD_LIBRARY_PATH."
        )
    runs = f"CUDA {facts['driver_cuda'] // 1000}.{facts['driver_cuda'] % 1000 // 10}"
    if facts["driver_cuda"] // 1000 < major:
        return "failed", (
            f"{has} runs up to {runs}, and {torch} is built for {facts['torch_cuda']}. "
            f"Install {needed}, or a build of torch for CUDA {facts['driver_cuda'] // 1000}."
        )
    if refusal := unusable_card(machine, facts):
        return "failed", refusal
    return "ok", f"{has} runs {runs}, and {torch} needs {major}."


def unusable_card(machine: Machine, facts: Facts) -> str | None:
    """Return why torch cannot drive one of the GPUs that Ray has on a node, or None if it can drive them all."""
    built_for = facts["torch_architectures"]
    unusable = [(name, capability) for name, capability in facts["cards"] if not has_kernels_for(capability, built_for)]
    usable = len(facts["cards"]) - len(unusable)
    if not unusable or usable >= machine.node.resources.get("GPU", 0):  # CUDA_VISIBLE_DEVICES may hide the others
        return None
    return explain_missing_kernels(*unusable[0], facts["packages"].get("torch", ""), built_for)


def compiler(machines: Sequence[Machine], facts: Mapping[str, Facts]) -> Check:
    """Check that each node with a GPU has the tools that `torch.compile` needs."""
    findings: dict[str, Finding] = {}
    for machine in machines:
        if not machine.node.resources.get("GPU"):
            continue
        findings[machine.name] = "ok", "a C compiler and Python's headers are there."
        if lacks := " and ".join(facts[machine.name]["compiler_lacks"]):
            remedy = "Stages will run uncompiled, which is slower. Install gcc and python3-dev."
            findings[machine.name] = "warning", f"torch.compile lacks {lacks}. {remedy}"
    return combined("compiler", by_node(findings) or [("skipped", "No GPU, so nothing is compiled by default.")])


def shared_memory(machines: Sequence[Machine], facts: Mapping[str, Facts], buffers: Mapping[str, int]) -> Check:
    """Check each node's /dev/shm and Ray object store. `buffers` has the bytes that its workers need in the store."""
    findings = {
        machine.name: _shared(machine, facts[machine.name], buffers.get(machine.name, 0)) for machine in machines
    }
    return combined("shared-memory", by_node(findings))


def _shared(machine: Machine, facts: Facts, buffers: int) -> Finding:
    size, store = facts["shared_memory"], machine.node.resources.get("object_store_memory", 0)
    if size is None:
        return "skipped", "this system has no /dev/shm."
    has = f"/dev/shm has {size / 2**20:,.0f} MiB, and Ray's object store {store / 2**20:,.0f} MiB"
    enlarge = "Enlarge it: `--shm-size` in Docker, or an emptyDir with `medium: Memory` in Kubernetes."
    if size < store:
        return "warning", f"{has}, which therefore lies on a disk. {enlarge}"
    if machine.node.resources.get("GPU", 0) > 1 and size - store < NCCL_SHARED_BYTES:
        return "warning", f"{has}, which leaves NCCL less than 1 GiB. {enlarge}"
    if store < buffers:
        return "warning", (
            f"{has}, but the workers' buffers need {buffers / 2**20:,.0f} MiB. "
            "They will buffer less. Lower resources.buffer_mb, or give `ray start` a larger --object-store-memory."
        )
    return "ok", f"{has}."
