"""Filters and weighs hosts, with the built-in rules and with plug-ins.

To add a built-in filter, add it to `FILTERS` in filters.py. To add a built-in weigher, define it at
the end of weighers.py, list it in `_ALL` there, and give it an entry point in setup.cfg. A weigher
that also chooses among one host's providers does that in search/provider_order.py.
"""
