"""Talking to a server under measurement: timed streams, their records, the probe and telemetry."""
