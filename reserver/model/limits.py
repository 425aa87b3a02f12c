"""Bounds on input, each well above real use. The manual lists them."""

NAME_LENGTH = 200
PATH_LENGTH = 255  # a provider's path below its host
IMAGE_LENGTH = 4096
AMOUNT = 2**31 - 1  # as in Placement
ALLOCATION_RATIO = 1_000_000
COUNT = 1000
PARTS = 64
CLASSES = 64  # on one provider, or in one part
TRAITS = 1000
TREE_DEPTH = 8
PROVIDERS = 1024  # in one host
SECONDS = 30 * 24 * 3600  # ttl and queue_for
HORIZON = 730 * 24 * 3600  # a lifetime, and how far ahead a window may end
PRIORITY = 1_000_000  # either way
QUEUED = 10_000  # requests that wait for room, in all
FLOWS = 5000  # running at once in one worker
BATCH = 1000  # requests or ids in one call
FILE_BYTES = 256 * 2**20
REQUEST_BYTES = 2**20
NESTING = 40
SSH_KEYS = 32
SSH_KEY_LENGTH = 8192
USER_DATA_BYTES = 64 * 2**10
TAGS = 50
CONSOLE_BYTES = 64 * 2**10  # the end of a console that `instance log` gives
# These count plain JSON. Escapes can make it seven times as long, which is still below the 16 MiB
# that RabbitMQ 4 and MariaDB accept by default.
MESSAGE_BYTES = 2**20
STATEMENT_BYTES = 2**20
CALL_BYTES = 512 * 2**20  # all the arguments of one call, which travel in chunks
