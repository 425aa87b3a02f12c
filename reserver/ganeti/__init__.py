"""`reserver-iallocator`, which answers Ganeti as `hail` does. Start reading at requests.py."""
