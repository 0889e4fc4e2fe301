"""HNSW graphs over the rows of a partition: how any backend builds one, and what it must satisfy."""
