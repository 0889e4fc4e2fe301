"""Encoding shards and building graphs on Ray. This is imported only for `executor="ray"`."""
