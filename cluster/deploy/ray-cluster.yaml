# A standing cluster for KubeRay 1.6 or later, whose workers scale from zero. Set the image and the RDMA device, then:
#   kubectl apply -f ray-cluster.yaml
#   kubectl port-forward service/vitrail-head-svc 8265 &
#   export RAY_AUTH_TOKEN=$(kubectl get secret vitrail -o jsonpath='{.data.auth_token}' | base64 -d)
#   vitrail submit job.yaml --address http://127.0.0.1:8265
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: vitrail, namespace: default}
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}  # the driver runs here, and no worker
    template:
      spec:
        restartPolicy: Never
        terminationGracePeriodSeconds: &grace 420
        containers:
          - name: ray
            image: &image registry.example.com/vitrail:0.1.0
            envFrom: &variables  # AWS_*, MLFLOW_TRACKING_* and HF_TOKEN, as needed
              - secretRef: {name: vitrail-env, optional: true}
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
    - groupName: decode  # for resources.decode_nodes: {role: decode}. A job starts one; minReplicas keeps more up.
      replicas: 0
      minReplicas: 0
      maxReplicas: 16
      labels: {role: decode}
      rayStartParams: {}
      template:
        spec:
          restartPolicy: Never
          containers:
            - name: ray
              image: *image
              envFrom: *variables
              resources: {limits: {cpu: "60", memory: 100Gi}}
