"""Decides what each step computes. Plain state machines: events and the time in, plans out."""
