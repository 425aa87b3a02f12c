"""Plans many moves at once: greedily, then by an exact search. Start reading at planner.py."""
