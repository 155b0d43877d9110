"""`python -m safe_wrappers`, the same as the `safe-wrappers` command."""

import sys

from .cli import main

sys.exit(main())
