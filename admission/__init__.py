"""`gpu-admission`: the scheduler extender, its cache, and trace replay."""

import vcuda  # noqa: F401 (it keeps this package's released module names importable)
