"""Learning the loss that search codes minimise."""
