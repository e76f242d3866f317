# Up to 8 spot GPUs on Google Cloud, which come when a job asks for them. From the project's folder:
#   ray up examples/clusters/gcp.yaml
#   ray submit examples/clusters/gcp.yaml run.py -- workers=1..8 dir=runs/a
# No machine gets a public address. Run these inside the network, and give it a Cloud NAT for installing packages.
cluster_name: lockstep
auth_mode: token
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: PROJECT_ID
  region: us-central1
  availability_zone: us-central1-a
  use_internal_ips: true

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # It holds the run's lock, so it is no spot machine.
  head:
    max_workers: 0
    resources: {CPU: 8}
    node_config:
      machineType: n2-standard-8
      networkInterfaces: &network [{subnetwork: regions/us-central1/subnetworks/default}]
      disks: &disks
        - boot: true
          autoDelete: true
          type: PERSISTENT
          # An Ubuntu with NVIDIA's driver and Python 3.14.
          initializeParams: {diskSizeGb: 200, sourceImage: IMAGE}
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      machineType: g2-standard-8
      networkInterfaces: *network
      disks: *disks
      scheduling: {provisioningModel: SPOT, instanceTerminationAction: DELETE, onHostMaintenance: TERMINATE}

initialization_commands:
  - sudo apt-get update && sudo apt-get install -y python3.14-venv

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

head_setup_commands:
  - pip install google-api-python-client cryptography

head_start_ray_commands:
  - python -Pm lockstep.cluster.host save; ray stop
  # With these health checks a node that falls silent is given up in about 15 seconds.
  - >-
    ulimit -Sn hard;
    RAY_enable_autoscaler_v2=0 RAY_enable_metrics_collection=0
    RAY_health_check_period_ms=1000 RAY_health_check_timeout_ms=3000 RAY_health_check_failure_threshold=4
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -Sn hard; ray start --address=$RAY_HEAD_IP:6379
  # Passes the cloud's notice of preemption on to Ray, so that the run saves and moves.
  - >-
    setsid --fork bash -c 'until curl -s -H "Metadata-Flavor: Google"
    http://metadata.google.internal/computeMetadata/v1/instance/preempted | grep -q TRUE; do sleep 1; done;
    ray drain-node --address=$RAY_HEAD_IP:6379 --reason=DRAIN_NODE_REASON_PREEMPTION --reason-message=spot
    --deadline-remaining-seconds=25' </dev/null >~/.lockstep/preemption.log 2>&1
