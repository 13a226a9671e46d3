# One job on a cluster of its own, for KubeRay 1.6 or later. If the head is lost, a new cluster resumes the job.
# Set the image, the RDMA device, and an output and an MLflow server that outlast the cluster. Then:
#   kubectl create configmap vitrail-job --from-file=job.yaml
#   kubectl apply -f ray-job.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: vitrail-job, namespace: default}
spec:
  entrypoint: >-  # with `exec` no shell is left to die of SIGTERM first
    exec vitrail run /job/job.yaml --address auto resources.wait_minutes=30
    output=s3://YOUR_BUCKET/runs/vitrail-job tracking.uri=http://mlflow.default.svc:5000
  runtimeEnvYAML: 'env_vars: {RAY_JOB_STOP_WAIT_TIME_S: "360"}'
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {num-cpus: "0"}
      template:
        spec:
          restartPolicy: Never
          terminationGracePeriodSeconds: &grace 420
          volumes: [{name: job, configMap: {name: vitrail-job}}]
          containers:
            - name: ray
              image: &image registry.example.com/vitrail:0.1.0
              envFrom: &variables
                - secretRef: {name: vitrail-env, optional: true}
              volumeMounts: [{name: job, mountPath: /job}]
              resources: {limits: {cpu: "4", memory: 16Gi}}
              lifecycle:  # before the head goes, its jobs stop at a checkpoint
                preStop: {exec: {command: [python, -m, vitrail.jobs.submission.evict]}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            terminationGracePeriodSeconds: *grace
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: *image
                envFrom: *variables
                env:  # on SIGTERM Ray gives the node notice, and the job saves before it leaves
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "360"}
                resources:
                  limits:
                    nvidia.com/gpu: "8"
                    rdma/rdma_shared_device_a: "1"  # as your RDMA device plug-in names it. Delete it if there is none.
                    cpu: "176"
                    memory: 512Gi
