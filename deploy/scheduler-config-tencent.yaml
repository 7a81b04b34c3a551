# Tencent's set-up, in which kube-scheduler binds and the extender only filters. It costs a second
# write for each pod; prefer scheduler-config.yaml.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
percentageOfNodesToScore: 100
extenders:
  - urlPrefix: http://127.0.0.1:3456/scheduler
    filterVerb: predicates
    nodeCacheCapable: true
    managedResources:
      - name: tencent.com/vcuda-core
      - name: tencent.com/vcuda-memory
