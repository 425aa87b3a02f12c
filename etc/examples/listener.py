"""Prints Reserver's notifications: python listener.py rabbit://user:password@host/vhost"""

import sys
import threading

import oslo_messaging
from oslo_config import cfg


class Endpoint:
    def __init__(self):
        self.revisions = {}  # a real service stores this with its own record of the object

    def info(self, context, publisher_id, event_type, payload, metadata):
        if payload.get("reserver_object.namespace") != "reserver":
            return  # other services may use the same topic
        data = payload["reserver_object.data"]
        if data["revision"] > self.revisions.get(data["id"], 0):  # not a repeat, and not late
            self.revisions[data["id"]] = data["revision"]
            print(event_type, data["id"], data["state"], flush=True)


if __name__ == "__main__":
    transport = oslo_messaging.get_notification_transport(cfg.CONF, sys.argv[1])
    target = oslo_messaging.Target(exchange="openstack", topic="versioned_notifications")
    listener = oslo_messaging.get_notification_listener(transport, [target], [Endpoint()])
    listener.start(override_pool_size=1)
    threading.Event().wait()
