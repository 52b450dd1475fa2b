"""Internal: searches for the trees that a collective runs on. Pure and deterministic."""
