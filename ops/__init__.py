"""Ready-made operations, written in the public DSL alone."""
