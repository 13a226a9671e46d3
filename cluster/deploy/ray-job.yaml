# One job on a cluster of its own, for KubeRay 1.6 or later. If the head is lost, a new cluster resumes the job.
#   kubectl create configmap vitrail-job --from-file=job.yaml
#   kubectl apply -f ray-job.yaml
apiVersion: ray.io/v1
kind: RayJob
metadata: {name: vitrail-job, namespace: default}
spec:
  entrypoint: vitrail run /job/job.yaml --address auto resources.wait_minutes=30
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
          volumes: [{name: job, configMap: {name: vitrail-job}}]
          containers:
            - name: ray
              image: &image registry.example.com/vitrail:0.1.0
              envFrom: &variables
                - secretRef: {name: vitrail-env, optional: true}
              volumeMounts: [{name: job, mountPath: /job}]
              resources: {limits: {cpu: "4", memory: 16Gi}}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 0
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            restartPolicy: Never
            tolerations: [{key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}]
            containers:
              - name: ray
                image: *image
                envFrom: *variables
                resources: {limits: {nvidia.com/gpu: "8", cpu: "88", memory: 512Gi}}
