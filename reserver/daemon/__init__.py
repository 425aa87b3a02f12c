"""The main loops of the three daemons, their metrics, and the check of their health."""
