"""GPU access through `cuda.bindings`, which the flavours install.

Only `conda`, `graph_sizes` and `launching` import without it.
"""
