"""The extender's view of the cluster, with the places that it has reserved."""
