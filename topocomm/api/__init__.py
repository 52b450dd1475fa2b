"""Internal: the two public communicators."""
