"""The taskflow flows. They import nothing of Reserver, and declare what they need."""
