"""`gpu-admission`: the scheduler extender, its books, and trace replay."""
