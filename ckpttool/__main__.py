"""`python -m ckpttool`."""

import os
import sys

if __name__ == "__main__":
    # `-m` puts the working directory first, where a `json.py` would take the place of Python's.
    # It stays importable, as it must if this package lies there, but goes last.
    if sys.path and os.path.isdir(sys.path[0]) and os.path.samefile(sys.path[0], "."):
        sys.path.append(sys.path.pop(0))

    from ckpttool._cli.main import main

    main()
