"""HNSW graphs over a partition: how any backend builds one, and what it must satisfy."""
