# Up to 8 spot GPUs on AWS, which come when a job asks for them. From the project's folder:
#   ray up examples/clusters/aws.yaml
#   ray submit examples/clusters/aws.yaml run.py -- workers=1..8 dir=s3://BUCKET/runs/a
cluster_name: lockstep
auth_mode: token
max_workers: 8
upscaling_speed: 8
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-west-2
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  # It holds the run's lock, so it is no spot machine.
  head:
    max_workers: 0
    resources: {CPU: 8}
    node_config:
      InstanceType: m6i.2xlarge
      # An Ubuntu with NVIDIA's driver and Python 3.14.
      ImageId: &image IMAGE_ID
      # A group of your own: SSH from your address, and everything from itself. Ray's would open SSH to the world.
      SecurityGroupIds: &groups [SECURITY_GROUP_ID]
      BlockDeviceMappings: &disks [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3, Encrypted: true}}]
  gpu:
    min_workers: 0
    max_workers: 8
    resources: {CPU: 8, GPU: 1}
    node_config:
      InstanceType: g6.2xlarge
      InstanceMarketOptions: {MarketType: spot}
      ImageId: *image
      SecurityGroupIds: *groups
      BlockDeviceMappings: *disks
      # One that may read and write your bucket.
      IamInstanceProfile: {Name: INSTANCE_PROFILE}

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
  - pip install boto3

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
    setsid --fork bash -c 'metadata=http://169.254.169.254/latest;
    until token=$(curl -s -X PUT -H "X-aws-ec2-metadata-token-ttl-seconds: 60" $metadata/api/token) &&
    curl -sf -H "X-aws-ec2-metadata-token: $token" $metadata/meta-data/spot/instance-action; do sleep 5; done;
    ray drain-node --address=$RAY_HEAD_IP:6379 --reason=DRAIN_NODE_REASON_PREEMPTION --reason-message=spot
    --deadline-remaining-seconds=110' </dev/null >~/.lockstep/preemption.log 2>&1
