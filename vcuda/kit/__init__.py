"""The kit for real cards: it measures what only hardware can tell. See docs/gpu-kit.md.

It runs where no package is installed, so it imports only the standard library, `pynvml`, which
is packed with it, and the parts of vcuda that need no more.
"""
