"""Models from other projects, translated into programs and checked node by node."""
