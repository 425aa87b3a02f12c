"""Functions that change records in a unit of work. Every change of state is made here."""
