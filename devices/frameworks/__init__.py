"""The places `torch`, `jax`, `paddle` and `onnxruntime`.

Each has three modules: `*_place` moves tensors, `*_ops` is the table of its kernels, and `*_quirks`
lists its bugs and conventions. Only `*_ops` imports the framework, when the place is opened.
"""
