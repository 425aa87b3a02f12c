"""One of the daemons, in which a function goes wrong while a file exists.

python faulty.py DAEMON MODULE:FUNCTION raise|hang FILE [the daemon's own arguments]
"""

import pkgutil
import sys
import time
from pathlib import Path
from unittest import mock

from reserver.cmd import daemons

if __name__ == "__main__":
    daemon, target, fault, trigger = sys.argv[1:5]
    del sys.argv[1:5]
    function = pkgutil.resolve_name(target)

    def faulty(*args, **kwargs):
        if Path(trigger).exists():
            Path(f"{trigger}.seen").touch()
            if fault == "raise":
                raise ZeroDivisionError("a planted fault")
            while Path(trigger).exists():
                time.sleep(0.05)
        return function(*args, **kwargs)

    mock.patch(target.replace(":", "."), faulty).start()
    getattr(daemons, daemon)()
