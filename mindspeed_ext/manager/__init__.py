"""Load the features, take them through their steps, and `repatch`."""
