"""One-off measurements, each behind a figure or a constant in the manual."""
