"""Trying the machines before a job does. Each check is a measurement on a node, and a pure function that judges it."""
