"""nova-compute as it is, except that it also finds the drivers in this folder."""

import os

from nova.cmd import compute  # isort: skip  (It must choose Nova's kind of threads first.)
import nova.virt

nova.virt.__path__.append(os.path.dirname(__file__))
compute.main()
