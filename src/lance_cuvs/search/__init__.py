"""The nearest neighbours of many queries: exactly, or by an index's codes."""
