"""Clouds, through SkyPilot."""
