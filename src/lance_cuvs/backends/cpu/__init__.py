"""The `cpu` backend: compiled loops and threads, in bounded memory."""
