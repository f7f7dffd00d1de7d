import sys

from cueline.cli import main

sys.exit(main())
