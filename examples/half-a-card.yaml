apiVersion: v1
kind: Pod
metadata:
  name: half-a-card
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: vcuda
      command: [python, -m, vcuda.workload, --seconds=600, --allocate=2GiB, --allocate=6GiB]
      resources:
        limits:
          tencent.com/vcuda-core: 50 # percent of one card's time
          tencent.com/vcuda-memory: 30 # units of 256 MiB
