"""File formats: text, JSON, YAML, tables and workbooks. Nothing here knows what a host is."""
