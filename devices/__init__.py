"""The built-in places. Each uses only what an outside adapter can."""
