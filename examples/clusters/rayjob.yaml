# A job on Kubernetes, with KubeRay 1.5.1 or later: kubectl apply -f examples/clusters/rayjob.yaml
# The image has Lockstep with its extra `cluster`, and your project in /project.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: lockstep
spec:
  # The run lives in a bucket, so that a retry on a new head resumes it.
  # A retry also follows `lockstep stop`, so delete the RayJob once that has saved.
  entrypoint: python /project/run.py workers=1..8 device=cuda dir=s3://BUCKET/runs/a
  backoffLimit: 3
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      serviceType: ClusterIP
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: IMAGE
              workingDir: /project
              # A node that falls silent is given up in about 15 seconds.
              env:
                - {name: RAY_health_check_period_ms, value: "1000"}
                - {name: RAY_health_check_timeout_ms, value: "3000"}
                - {name: RAY_health_check_failure_threshold, value: "4"}
              resources:
                limits: {cpu: 4, memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 0
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            # On SIGTERM Ray drains the node, and the run saves and moves.
            terminationGracePeriodSeconds: 120
            containers:
              - name: worker
                image: IMAGE
                env:
                  - {name: RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S, value: "110"}
                resources:
                  limits: {cpu: 8, memory: 32Gi, nvidia.com/gpu: 1}
