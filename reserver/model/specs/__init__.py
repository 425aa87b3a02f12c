"""What users write: requests, hosts, flavors and external instances, each with its parser."""
