"""oslo.messaging on RabbitMQ, through its public names only, with a deadline on every wait."""
