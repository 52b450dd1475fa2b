"""Internal: all that comes before the first call. It surveys, tests and measures, and then builds the groups."""
