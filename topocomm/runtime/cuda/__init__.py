"""Internal: the engine for arrays on GPUs."""
