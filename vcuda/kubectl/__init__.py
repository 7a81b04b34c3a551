"""The kubectl plugins: the cluster's cards and tenants, read from the API server."""
