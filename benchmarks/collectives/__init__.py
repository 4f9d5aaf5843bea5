"""Allreduce beside Gloo and MPI."""
