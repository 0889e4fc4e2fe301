"""What a backend must do, which one runs, and the mathematics that they share."""
