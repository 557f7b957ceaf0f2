"""Verifying a checkout of the published study."""
