"""The code that runs inside worker processes, one module for each library."""
