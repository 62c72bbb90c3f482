"""The pytest side: `OpTest`, its items, and the controller of a run."""
