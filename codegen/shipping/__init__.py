"""Emitted CUDA modules."""
