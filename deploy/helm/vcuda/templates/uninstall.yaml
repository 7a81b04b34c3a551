{{- $hook := dict "helm.sh/hook" "post-delete" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded,hook-failed" }}
{{- $rules := `
- {apiGroups: [""], resources: [nodes], verbs: [list, patch]}
- {apiGroups: [""], resources: [pods], verbs: [list]}` -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "vcuda.metadata" (list . "vcuda-uninstall") | nindent 2 }}
  annotations:
    {{- toYaml $hook | nindent 4 }}
{{- include "vcuda.grant" (dict "root" . "account" "vcuda-uninstall" "name" "vcuda-uninstall" "rules" $rules "annotations" $hook) }}
---
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "vcuda.metadata" (list . "vcuda-uninstall") | nindent 2 }}
  annotations:
    {{- merge (dict "helm.sh/hook-weight" "1") $hook | toYaml | nindent 4 }}
spec:
  activeDeadlineSeconds: 120
  template:
    spec:
      serviceAccountName: vcuda-uninstall
      restartPolicy: OnFailure
      {{- include "vcuda.pullSecrets" . | nindent 6 }}
      nodeSelector: {kubernetes.io/os: linux}
      tolerations:
        {{- toYaml .Values.admission.tolerations | nindent 8 }}
      containers:
        - name: unmark-nodes
          {{- include "vcuda.image" . | nindent 10 }}
          command: [python, -c, {{ .Files.Get "files/unmark_nodes.py" | quote }}, {{ quote .Release.Namespace }}]
          resources:
            requests: {cpu: 50m, memory: 128Mi}
          {{- include "vcuda.unprivileged" . | nindent 10 }}
