"""The operations that go by the clock: bookings, maintenance windows and lifetimes."""
