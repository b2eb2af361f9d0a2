"""`python -m scanfold`."""

import sys

from scanfold.cli import main

if __name__ == "__main__":
    sys.exit(main())
