# Machines that you already have. Fill in the addresses, the user and the key, then from this folder:
#   ray up cluster.yaml
#   ray submit cluster.yaml run.py -- workers=2 dir=runs/a
# docs/clusters.md has the rest. Each machine needs sshd, rsync, and Python 3.14.
cluster_name: lockstep
auth_mode: token

provider:
  type: local
  head_ip: HEAD_ADDRESS
  worker_ips: [WORKER_ADDRESS]

auth:
  ssh_user: USER
  # `ray up` copies this key to the head, which starts the others with it. Make one for the cluster alone.
  ssh_private_key: PATH_TO_KEY

file_mounts:
  ~/project: .
rsync_exclude: [.git, .venv, __pycache__, .*_cache, /runs, /lockstep.out]

setup_commands:
  # A Python that has Lockstep is used as it is. Otherwise requirements.txt is installed, and again when it changes.
  - >-
    cd ~/project && if [ -d ~/.lockstep/venv ] || ! python -Pc "import lockstep.cluster" 2>/dev/null; then
    python3.14 -m venv ~/.lockstep/venv && . ~/.lockstep/venv/bin/activate &&
    { cmp -s requirements.txt ~/.lockstep/installed.txt ||
    { pip install -r requirements.txt && cp requirements.txt ~/.lockstep/installed.txt; }; }; fi &&
    python -Pm lockstep.cluster.host prepare

head_start_ray_commands:
  - python -Pm lockstep.cluster.host save; ray stop
  # The first autoscaler, since the second starts no machine of this provider.
  # A node takes the address that SSH reached it at: with no route to the internet, Ray would take 127.0.1.1.
  # With these health checks a host that falls silent is given up in about 15 seconds.
  - >-
    ulimit -Sn hard;
    RAY_enable_autoscaler_v2=0 AUTOSCALER_UPDATE_INTERVAL_S=2 AUTOSCALER_HEARTBEAT_TIMEOUT_S=15
    RAY_enable_metrics_collection=0
    RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=3000 RAY_health_check_failure_threshold=4
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3) --autoscaling-config=~/ray_bootstrap_config.yaml
  - python -Pm lockstep.cluster.host wait

worker_start_ray_commands:
  - ray stop
  - ulimit -Sn hard; ray start --address=$RAY_HEAD_IP:6379 --node-ip-address=$(echo $SSH_CONNECTION | cut -d' ' -f3)
