"""`python -m reserver.cmd` is the `reserver` command."""

import sys

from reserver.cmd.cli import main

if __name__ == "__main__":
    sys.exit(main())
