"""Internal: the engine for arrays in host memory."""
