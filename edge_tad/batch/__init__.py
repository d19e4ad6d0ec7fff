"""Scans many recordings: on every core or on a cluster, resumably, with a dashcam's files joined into drives."""
