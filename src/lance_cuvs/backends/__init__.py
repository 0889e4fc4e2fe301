"""What a backend must do, which one runs, and the one that needs no GPU."""
