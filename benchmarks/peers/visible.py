"""The paths that a jailed peer may read."""

import os
import sys

SYSTEM = [path for path in ("/usr", "/lib", "/lib64", "/bin", "/etc") if os.path.exists(path)]
PYTHON = sorted({sys.prefix, sys.base_prefix})
