"""Symbols that follow code written in catalogue ops, for its noise and its gradients."""
