"""Pods come and go on the real cluster while its parts are killed. See docs/chaos.md."""
