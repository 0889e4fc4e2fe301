"""Train and encode Lance IVF_PQ indexes on the GPU."""
