"""Use cases, the flow runner, cleanup and audit."""
