"""How right and how good an artifact is: verification, exact search and predicted recall."""
