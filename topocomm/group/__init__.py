"""Internal: the ranks that make calls together. It checks, prepares, launches and follows each call."""
