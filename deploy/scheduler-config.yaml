# The recommended set-up, for kube-scheduler --config on Kubernetes 1.25 and later, with
# gpu-admission on the same host.
apiVersion: kubescheduler.config.k8s.io/v1
kind: KubeSchedulerConfiguration
clientConnection:
  kubeconfig: /etc/kubernetes/scheduler.conf
# The extender can choose only among the nodes that it is offered.
percentageOfNodesToScore: 100
extenders:
  # It passes one node, so it must be the last extender.
  - urlPrefix: http://127.0.0.1:3456/scheduler
    filterVerb: filter
    prioritizeVerb: prioritize
    bindVerb: bind
    preemptVerb: preempt
    weight: 1
    nodeCacheCapable: true
    # All three: a pod that asks only for an unlisted one would bypass the extender.
    managedResources:
      - name: tencent.com/vcuda-core
      - name: tencent.com/vcuda-memory
      - name: aliyun.com/gpu-mem
