"""Runs emitted CUDA on the CPU."""
