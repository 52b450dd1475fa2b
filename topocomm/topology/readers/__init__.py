"""Internal: one reader for each source. Each returns a `Layout` that holds only what the source says."""
