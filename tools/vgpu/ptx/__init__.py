"""Compile the PTX that NVRTC emits into a shared library for the CPU, by way of C++."""
