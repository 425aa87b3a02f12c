"""The `reserver` command and the daemons' entry points: arguments, output and start-up."""
