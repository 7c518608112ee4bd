# An elastic job on KubeRay: kubectl apply -f rayjob.yaml
# Replace IMAGE, which needs this package with its [ray], [cuda] and storage extras, and the entrypoint's flags.
# This was written from KubeRay's documentation, and has not run on a cluster.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: maxtext
spec:
  entrypoint: >-
    maxtext-run --ray 2:4 -- quickstart.yml hardware=gpu run_name=elastic
    base_output_directory=gs://BUCKET/runs
  shutdownAfterJobFinishes: true
  rayClusterSpec:
    rayVersion: "2.61.0"
    headGroupSpec:
      rayStartParams:
        num-cpus: "0" # The launcher runs here, so keep the head off spot machines.
      template:
        spec:
          serviceAccountName: maxtext
          containers:
            - name: head
              image: IMAGE
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 4
        minReplicas: 2
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            serviceAccountName: maxtext
            containers:
              - name: worker
                image: IMAGE
                resources:
                  limits: {nvidia.com/gpu: "8"}
