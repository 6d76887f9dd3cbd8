"""`lorikeet serve`: runs a model behind the HTTP and gRPC ports."""
