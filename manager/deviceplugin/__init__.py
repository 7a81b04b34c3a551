"""The front end that speaks the kubelet's device plugin protocol."""
