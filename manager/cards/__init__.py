"""The node's cards: what NVML says of them, their health, and the labels that follow."""
