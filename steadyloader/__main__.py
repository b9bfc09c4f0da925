"""`python -m steadyloader` is the `steadyloader` command."""

import sys

from steadyloader._cli.main import main

if __name__ == "__main__":
    sys.exit(main())
