# The trainer on two v5e-16 slices of a GKE cluster that has JobSet installed. Change the lines marked CHANGE,
# then: kubectl apply -f jobset.yaml. To delete the JobSet saves a checkpoint; to apply it again resumes.
apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: maxtext
  annotations:
    # Each slice has a node pool to itself.
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    # All pods are made anew after an eviction (status 75), and after any failure that their launchers could
    # not mend, such as a time-out while joining.
    maxRestarts: 100
    # The old pods may still be saving.
    restartStrategy: BlockingRecreate
    rules:
      - name: somethingMustBeChanged  # status 2, by the podFailurePolicy below
        action: FailJobSet
        onJobFailureReasons: [PodFailurePolicy]
  replicatedJobs:
    - name: slice
      replicas: 2  # CHANGE: slices
      template:
        spec:
          parallelism: 4  # CHANGE: hosts in a slice
          completions: 4  # CHANGE: the same
          completionMode: Indexed
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - action: FailJob
                onExitCodes: {containerName: trainer, operator: In, values: [2]}
          template:
            spec:
              restartPolicy: Never
              terminationGracePeriodSeconds: 300  # for an evicted pod to save
              # On the host's network a pod would act as its node's account, whatever this says.
              serviceAccountName: maxtext  # one that may read, write and delete in the bucket
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: tpu-v5-lite-podslice  # CHANGE
                cloud.google.com/gke-tpu-topology: 4x4  # CHANGE
              containers:
                - name: trainer
                  image: MY_REGISTRY/maxtext  # CHANGE: built from end_to_end/tpu/Dockerfile
                  # No shell, so that SIGTERM reaches the launcher.
                  command: [python3, -m, MaxText.launch, --max-restarts, "20", --]
                  args:  # CHANGE: our config and its flags, or any program in the image and its arguments
                    - tpu/multislice.yml
                    - run_name=demo
                    - base_output_directory=gs://my-bucket/runs
                  securityContext:
                    privileged: true
                  resources:
                    limits:
                      google.com/tpu: 4
