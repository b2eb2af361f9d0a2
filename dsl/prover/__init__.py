"""Decides whether an operator is associative."""
