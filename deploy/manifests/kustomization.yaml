resources:
  - vcuda.yaml
images:
  # Where you pushed the image that `make image` built.
  - name: localhost/vcuda
    newName: localhost/vcuda
  # Where your cluster gets kube-scheduler, and your cluster's version.
  - name: kube-scheduler
    newName: localhost/kube-scheduler
    newTag: v1.34.3
