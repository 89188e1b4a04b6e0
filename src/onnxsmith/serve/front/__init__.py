"""The ways in: HTTP and gRPC, and who may use them."""
