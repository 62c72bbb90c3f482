"""Planted faults, for measuring the catch rate."""
