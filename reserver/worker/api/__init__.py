"""The RPC methods, and the checks of a call's arguments and of its caller's rights."""
