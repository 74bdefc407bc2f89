"""The processing of a walk, independent of HTTP. Start at `identify`."""
