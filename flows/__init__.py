"""What a boot and a move do, step by step, as taskflow flows. Start with `boot`.

A flow changes records through `reserver.model`, and reaches the worker through `protocols`.
"""
