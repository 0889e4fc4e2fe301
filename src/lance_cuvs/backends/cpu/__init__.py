"""The `cpu` backend: BLAS and threads, in bounded memory."""
