"""What every benchmark needs. Peers import this too, so it depends on NumPy alone."""
