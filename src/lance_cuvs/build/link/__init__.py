"""Building the graphs of a segment whose codes are written."""
