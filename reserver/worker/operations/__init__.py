"""What the API's calls do to reservations, instances, quotas and flavors."""
