"""Plans, schedule spaces, the cost model, the tuner and its records."""
