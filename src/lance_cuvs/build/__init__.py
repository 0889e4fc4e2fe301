"""From a column's rows to a model, an artifact or a segment's files."""
