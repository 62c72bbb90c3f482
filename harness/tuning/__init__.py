"""Tuning: the tightest tolerance between a kernel's rounding and a gross fault."""
