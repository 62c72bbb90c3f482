"""This repository's pytest settings. The plugin itself loads by entry point."""

import os

# Tests run side by side, one for each core.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

pytest_plugins = ["pytester"]
