"""The `cpu` backend: the loops of `host`, in bounded memory."""
