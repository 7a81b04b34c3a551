apiVersion: v1
kind: Pod
metadata:
  name: whole-card
spec:
  restartPolicy: Never
  terminationGracePeriodSeconds: 1
  containers:
    - name: main
      image: vcuda
      command: [python, -m, vcuda.workload, --seconds=600]
      resources:
        limits:
          tencent.com/vcuda-core: 100 # 200 is two cards
