"""The language: the IR, tracing, the reference loop, the prover and derivations. It imports no other part."""
