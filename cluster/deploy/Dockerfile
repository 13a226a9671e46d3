# One image for the head and the workers. torch's wheel brings CUDA; the host needs only NVIDIA's driver and runtime.
#   docker build -f cluster/deploy/Dockerfile -t vitrail .
FROM python:3.11-slim

# torch.compile needs a compiler, and KubeRay's health probes need wget.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget && rm -rf /var/lib/apt/lists/*

COPY pyproject.toml constraints.txt README.md /src/
COPY vitrail /src/vitrail
COPY cluster /src/cluster
COPY jobs /src/jobs
COPY model /src/model
COPY pipeline /src/pipeline
RUN pip install --no-cache-dir -c /src/constraints.txt /src && rm -rf /src

RUN useradd --create-home --uid 1000 ray
USER 1000
WORKDIR /home/ray
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
CMD ["vitrail", "--help"]
