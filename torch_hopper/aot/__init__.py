"""From a spec to a callable kernel: compile, store, load. Nothing here needs torch."""
