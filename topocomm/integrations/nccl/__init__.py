"""Internal: the Python side of the library that stands in front of NCCL. core/library has the library itself."""
