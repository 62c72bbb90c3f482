"""Case generation: sizes, values, layouts and attributes, crossed."""
