"""`watch`: live cameras, the store of events, evidence and the status page."""
