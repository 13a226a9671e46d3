# Ray's cluster launcher on AWS: an on-demand head with MLflow, and spot GPU workers that scale from zero.
# docs/cloud.md has the steps. Only SSH is open to the outside: the dashboard and MLflow listen on loopback.
cluster_name: vitrail
auth_mode: token
max_workers: 12
idle_timeout_minutes: 10

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a  # one zone: traffic between zones is slower, and charged
  cache_stopped_nodes: false
auth: {ssh_user: ubuntu}

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # the driver runs here, and no worker
    node_config:
      InstanceType: m7i.2xlarge
      ImageId: &image ami-00000000000000000  # the Deep Learning Base GPU AMI (Ubuntu 24.04, driver 580 or later) of your region
      IamInstanceProfile: {Name: vitrail-head}
      BlockDeviceMappings: &disk [{DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, VolumeType: gp3}}]
  gpu:
    max_workers: 8
    resources: {CPU: 192, GPU: 8, "accelerator_type:H100": 1}
    node_config:
      InstanceType: p5.48xlarge
      <<: &spot
        ImageId: *image
        IamInstanceProfile: {Name: vitrail-worker}
        BlockDeviceMappings: *disk
        InstanceMarketOptions: {MarketType: spot}
  decode:  # for resources.decode_nodes: {role: decode}. A job starts one; min_workers keeps more up.
    min_workers: 0
    max_workers: 4
    resources: {CPU: 64}
    labels: {role: decode}
    node_config: {InstanceType: c7i.16xlarge, <<: *spot}

file_mounts:
  ~/dist: ./dist  # Vitrail's wheel, from `pip wheel --no-deps -w dist .`
  ~/constraints.txt: ./constraints.txt  # a node that starts next week must get the head's Ray, to the patch release
setup_commands:
  - sudo apt-get -o DPkg::Lock::Timeout=600 update && sudo apt-get -o DPkg::Lock::Timeout=600 install -y python3-venv python3-dev
  - python3 -m venv ~/venv && ~/venv/bin/pip install --quiet -c ~/constraints.txt ~/dist/vitrail-*.whl boto3
  - grep -q venv/bin ~/.bashrc || echo 'export PATH=~/venv/bin:$PATH' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  - >-
    curl -sf http://127.0.0.1:5000/health || (MLFLOW_DISABLE_TELEMETRY=true setsid nohup
    mlflow server --host 127.0.0.1 --port 5000 --backend-store-uri sqlite:///mlflow.db > mlflow.log 2>&1 &)
  - >-
    ulimit -n 65536; MLFLOW_TRACKING_URI=http://127.0.0.1:5000
    ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
