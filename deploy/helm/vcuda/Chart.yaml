apiVersion: v2
name: vcuda
description: Fractional NVIDIA GPUs for Kubernetes, with quotas that hold
type: application
kubeVersion: ">=1.25.0-0"
# deploy/render copies both from the package's version.
version: 0.1.0
appVersion: 0.1.0
