"""`python -m refgraft`."""

import sys

from refgraft.cli import main

sys.exit(main())
