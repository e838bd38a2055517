"""Name what ranks disagree on, and the group in which they wait for each other in vain."""
