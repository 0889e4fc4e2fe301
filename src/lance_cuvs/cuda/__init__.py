"""GPUs over `cuda.bindings`, which the flavours bring. Import this only where one is needed."""
