"""The `cpu` backend: the loops of `lance_cuvs.numerics`, in bounded memory."""
