import sys

from opharness.cli import main

sys.exit(main())
