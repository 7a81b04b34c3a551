"""What kube-scheduler and the API server ask, and our answers."""
