"""What every op stands on: its base class, launch plans, tile counters and the GPU's facts."""
