"""The API server, as the node sees it: its own pods, and events."""
