"""The public gRPC service, lorikeet.v1.Inference. It translates to and from the native routes."""
