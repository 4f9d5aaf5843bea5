"""What every transport and every kind of memory must do, faults included."""
