"""What runs in the environment of Nova, which has none of Reserver's dependencies."""
