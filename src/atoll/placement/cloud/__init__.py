"""Runs on rented machines, through SkyPilot."""
