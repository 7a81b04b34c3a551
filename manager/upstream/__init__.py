"""What the daemons that gpu-manager replaces leave behind, and the routes that they served."""
