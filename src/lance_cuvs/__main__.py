import sys

from lance_cuvs.cli import main

if __name__ == "__main__":
    sys.exit(main())
