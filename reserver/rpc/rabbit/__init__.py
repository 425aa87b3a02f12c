"""Calls, replies and notifications over RabbitMQ, in oslo.messaging's format and with its settings.

oslo.messaging's own driver has no public way to limit what a server takes in, to learn that a
notification was lost, to bound an attempt to connect or to delete a reply queue. So Reserver holds
its connections itself, with py-amqp. A program that uses oslo.messaging sees no difference.
"""
