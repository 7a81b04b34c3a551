"""`gpu-admission simulate`: replays a trace through the placement code."""
