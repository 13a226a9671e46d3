# One image for the head and the workers. torch's wheel brings CUDA; the host needs NVIDIA's runtime and driver 580 or later.
#   docker build -f cluster/deploy/Dockerfile -t vitrail .
FROM python:3.11-slim

# torch.compile needs a compiler, and KubeRay's health probes need wget. Without the RDMA libraries NCCL uses TCP.
RUN apt-get update && apt-get install -y --no-install-recommends g++ wget libibverbs1 ibverbs-providers librdmacm1 && rm -rf /var/lib/apt/lists/*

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
ENV RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
# NVIDIA's runtime refuses a driver that is too old for torch's CUDA, and says so.
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility NVIDIA_REQUIRE_CUDA="cuda>=13.0"
# GKE mounts the driver here, and tells the loader nothing.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 PATH=$PATH:/usr/local/nvidia/bin
CMD ["vitrail", "--help"]
