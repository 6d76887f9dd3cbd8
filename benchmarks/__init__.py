"""Measures Lorikeet against its targets and its peers. Start at `scenarios`."""
