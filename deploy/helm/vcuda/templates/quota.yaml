# GKE admits the critical priority classes only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  {{- include "vcuda.metadata" (list . "vcuda-critical-pods") | nindent 2 }}
spec:
  hard: {pods: 10k}
  scopeSelector:
    matchExpressions:
      - scopeName: PriorityClass
        operator: In
        values: [system-node-critical, system-cluster-critical]
