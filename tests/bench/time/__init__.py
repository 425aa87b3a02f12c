"""What bookings cost, and what earmarks and pre-emption do to a production trace."""
