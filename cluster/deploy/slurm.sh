#!/bin/bash
# Run a job on a Ray cluster that lasts for one Slurm allocation. With Vitrail's environment active:
#   sbatch --nodes=4 slurm.sh job.yaml [KEY=VALUE]...
# Six minutes before the time limit, or on `scancel --batch --signal=TERM`, the job saves a checkpoint and stops.
# The same command resumes it. RAY_HEAD_IP picks the first node's address, and so the network.
#SBATCH --job-name=vitrail
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@360
set -euo pipefail

RAY_AUTH_TOKEN=$(python -c 'import secrets; print(secrets.token_hex(32))')
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_USAGE_STATS_ENABLED=0
export RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID
port=${RAY_PORT:-6379}
others=$((SLURM_JOB_NUM_NODES - 1))

# A node often knows its own name as 127.0.1.1, so another looks it up.
look_up=(python -c 'import socket, sys; print(socket.gethostbyname(sys.argv[1]))' "$SLURMD_NODENAME")
if ((others)); then
    look_up=(srun --nodes=1 --ntasks=1 --exclude="$SLURMD_NODENAME" "${look_up[@]}")
fi
head=${RAY_HEAD_IP:-$("${look_up[@]}")}
if ((others)) && [[ $head = 127.* ]]; then
    echo "The other nodes cannot reach $SLURMD_NODENAME at $head. Set RAY_HEAD_IP to its address." >&2
    exit 2
fi
address=$head:$port

# Left to itself, Ray keeps a limit of 1,024 open files, and counts cores that Slurm has not given to this job.
# shellcheck disable=SC2016  # each node expands this for itself
on_node=(bash -c 'ulimit -Sn "$(ulimit -Hn)"; exec "$@" --num-cpus="$(python -m vitrail.cluster.cores)"' on_node)

# Slurm runs this script on the first node, and ends what it leaves running.
"${on_node[@]}" ray start --head --node-ip-address="$head" --port="$port" --include-dashboard=false
if ((others)); then
    srun --nodes="$others" --ntasks="$others" --exclude="$SLURMD_NODENAME" --cpu-bind=none \
        "${on_node[@]}" ray start --address="$address" --block &
fi

# Without an autoscaler, a job is fitted to the nodes that are there when it starts.
timeout 600 python - "$address" "$SLURM_JOB_NUM_NODES" <<'PYTHON'
import sys, time, ray
ray.init(sys.argv[1])
while sum(node["Alive"] for node in ray.nodes()) < int(sys.argv[2]):
    time.sleep(1)
PYTHON

exec vitrail run "$@" --address "$address"  # in this shell's place, so that it gets Slurm's signal
