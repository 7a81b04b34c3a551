{{- if .Values.webhook.enabled }}
{{- if eq .Release.Namespace "default" }}
  {{- fail "the webhook leaves its own namespace alone, so GPU pods in `default` would miss the scheduler; add --namespace vcuda --create-namespace" }}
{{- end }}
{{- /* An upgrade keeps the certificate: old pods must go on answering until new ones are ready. */}}
{{- $secret := (lookup "v1" "Secret" .Release.Namespace "vcuda-webhook").data }}
{{- if not $secret }}
  {{- $host := printf "vcuda-webhook.%s.svc" .Release.Namespace }}
  {{- $ca := genCA "vcuda-webhook" 3650 }}
  {{- $pair := genSignedCert $host nil (list $host) 3650 $ca }}
  {{- $secret = dict "ca.crt" (b64enc $ca.Cert) "tls.crt" (b64enc $pair.Cert) "tls.key" (b64enc $pair.Key) }}
{{- end -}}
apiVersion: v1
kind: Secret
type: kubernetes.io/tls
metadata:
  {{- include "vcuda.metadata" (list . "gpu-admission" "vcuda-webhook") | nindent 2 }}
data:
  {{- toYaml $secret | nindent 2 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "vcuda.metadata" (list . "vcuda-webhook") | nindent 2 }}
spec:
  selector:
    {{- include "vcuda.selector" (list . "gpu-admission") | nindent 4 }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: vcuda
  labels:
    {{- include "vcuda.labels" (list . "gpu-admission") | nindent 4 }}
webhooks:
  {{- range list
    (dict "group" "" "resources" "pods" "operations" "CREATE" "spec" "spec")
    (dict "group" "apps" "resources" "deployments, daemonsets, statefulsets" "operations" "CREATE, UPDATE" "spec" "spec.template.spec")
    (dict "group" "batch" "resources" "jobs" "operations" "CREATE" "spec" "spec.template.spec")
    (dict "group" "batch" "resources" "cronjobs" "operations" "CREATE, UPDATE" "spec" "spec.jobTemplate.spec.template.spec")
  }}
  - name: {{ splitList "," .resources | first }}.vcuda.io
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Ignore
    timeoutSeconds: 5
    reinvocationPolicy: IfNeeded # a later webhook may add a GPU container
    clientConfig:
      service: {name: vcuda-webhook, namespace: {{ $.Release.Namespace }}, path: /webhook}
      caBundle: {{ index $secret "ca.crt" }}
    rules:
      - apiGroups: [{{ quote .group }}]
        apiVersions: [v1]
        resources: [{{ .resources }}]
        operations: [{{ .operations }}]
    namespaceSelector:
      matchExpressions:
        - {key: kubernetes.io/metadata.name, operator: NotIn, values: [{{ $.Release.Namespace }}]}
    {{- if semverCompare ">=1.28.0-0" $.Capabilities.KubeVersion.Version }}
    matchConditions: # so that other pods never wait for us
      - name: asks-for-a-gpu
        expression: >-
          (object.{{ .spec }}.containers +
          (has(object.{{ .spec }}.initContainers) ? object.{{ .spec }}.initContainers : []))
          .exists(c, has(c.resources) && has(c.resources.limits) &&
          {{ include "vcuda.resourceNames" $ }}.exists(name, name in c.resources.limits))
    {{- end }}
  {{- end }}
{{- end }}
