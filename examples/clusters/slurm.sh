#!/bin/bash
# From the project's folder, with Lockstep's environment active on a shared disk:
#   sbatch examples/clusters/slurm.sh run.py workers=8 dir=runs/a
# Two minutes before the time limit the run saves and ends. The same line again resumes it.
#SBATCH --nodes=2
#SBATCH --gpus-per-node=4
#SBATCH --exclusive
#SBATCH --time=24:00:00
#SBATCH --signal=B:TERM@120
set -euo pipefail

# Other users of these machines can reach Ray's ports, so the job has a token of its own.
RAY_AUTH_TOKEN=$(python -c "import secrets; print(secrets.token_hex(32))")
export RAY_AUTH_TOKEN RAY_AUTH_MODE=token RAY_TMPDIR=/tmp/ray-$SLURM_JOB_ID RAY_enable_metrics_collection=0
export RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=3000 RAY_health_check_failure_threshold=4

head=$(hostname -I | cut -d' ' -f1)
ray start --head --node-ip-address="$head" --port=6379 --include-dashboard=false --disable-usage-stats
export RAY_ADDRESS=$head:6379
if ((others = SLURM_JOB_NUM_NODES - 1)); then
  srun --nodes=$others --ntasks=$others --exclude="$SLURMD_NODENAME" --cpu-bind=none --no-kill \
    ray start --address="$RAY_ADDRESS" --block &
fi

timeout 300 python - <<'PYTHON'
import os, time, ray

ray.init()
while sum(node["Alive"] for node in ray.nodes()) < int(os.environ["SLURM_JOB_NUM_NODES"]):
    time.sleep(1)
PYTHON

# It takes this shell's place, and so gets the signal. Slurm ends Ray with the job.
exec python "$@"
