"""The kernels of a graph's steps. `lance_cuvs.graph.steps` defines costs and keys."""
