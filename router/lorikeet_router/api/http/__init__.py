"""HTTP plumbing that every dialect shares: the route table, keys, bodies, replies and the playground."""
