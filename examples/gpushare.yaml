apiVersion: apps/v1
kind: Deployment
metadata:
  name: gpushare
spec:
  replicas: 2
  selector:
    matchLabels: {app: gpushare}
  template:
    metadata:
      labels: {app: gpushare}
    spec:
      terminationGracePeriodSeconds: 1
      containers:
        - name: main
          image: vcuda
          command: [python, -m, vcuda.workload, --seconds=600]
          resources:
            limits:
              aliyun.com/gpu-mem: 2 # GiB
