"""Run by `make test` in an environment that has every dependency at its lowest stated version."""
