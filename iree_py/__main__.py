"""`python -m iree_py` is the `iree-py` command."""

import sys

from iree_py.cli.main import main

if __name__ == "__main__":
    sys.exit(main())
