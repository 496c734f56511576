"""Episodes into answers."""
