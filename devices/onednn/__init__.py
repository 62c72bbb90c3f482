"""The `onednn` place: oneDNN's primitives, through a binding that is built at install time."""

from opharness.devices.onednn.place import OneDnn

__all__ = ["OneDnn"]
