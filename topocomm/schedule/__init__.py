"""Internal: turns a plan into a `Program` of copies and reductions, orders it, and proves it right."""
