"""The public gRPC service, lorikeet.v1.Inference. Its messages have the fields of the TGI dialect."""
