"""The kubelet's side: its device plugin protocol and its checkpoint."""
