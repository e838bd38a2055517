"""`--enable-high-availability`: the survivors of a dead rank save the last finished step."""
