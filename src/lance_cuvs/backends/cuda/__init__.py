"""GPU access through `cuda.bindings`, which the flavours install.

Only `conda` and `launching` import without it.
"""
