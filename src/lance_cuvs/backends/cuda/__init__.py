"""GPUs over `cuda.bindings`, which the flavours bring. Only `launching` imports without it."""
