"""Carries out the scheduler's plans on a shard, and hands the tokens to the requests."""
