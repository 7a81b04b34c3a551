"""The files that Tencent's gpu-manager read, and the routes that it served."""
