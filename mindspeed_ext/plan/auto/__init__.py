"""`plan --auto`: predict a step, and search for the fastest placement. It needs no torch."""
