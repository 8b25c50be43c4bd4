import sys

from horosignrun.cli import main

sys.exit(main())
