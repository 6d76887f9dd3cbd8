"""The HTTP and gRPC APIs. Each dialect only translates to and from the pipeline's types."""
