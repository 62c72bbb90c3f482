"""The conformance suite that `opharness run` runs."""
