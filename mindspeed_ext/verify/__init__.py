"""Turn a job's flags into a parity run that fits a laptop."""
