"""How good an index is: its recall, its cheapest search, and whether its codes are right."""
