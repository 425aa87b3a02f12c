"""Calls over the bus or within one process. A channel takes a client's calls to a worker, a link
takes a worker's orders to agents, and a reporter takes an agent's reports to a worker."""
