"""Arguments, dispatch, memory, threads and the artifact cache."""
