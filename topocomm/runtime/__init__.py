"""Internal: takes in arrays and runs programs on them. Only here is CuPy imported, and only on demand."""
