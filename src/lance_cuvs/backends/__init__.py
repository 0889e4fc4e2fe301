"""The backend contract, the choice of a backend, and the CPU backend."""
