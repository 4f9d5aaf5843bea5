"""Drop-ins for vendor APIs."""
