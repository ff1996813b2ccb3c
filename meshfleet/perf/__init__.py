"""Load, soak, chaos and comparison runs: `python -m meshfleet.perf`."""
