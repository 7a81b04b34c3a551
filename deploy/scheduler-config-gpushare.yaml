# gpushare's set-up, in which kube-scheduler picks among the nodes that fit. That packs less
# tightly; prefer scheduler-config.yaml.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
extenders:
  - urlPrefix: http://127.0.0.1:3456/gpushare-scheduler
    filterVerb: filter
    bindVerb: bind
    nodeCacheCapable: true
    managedResources:
      - name: aliyun.com/gpu-mem
