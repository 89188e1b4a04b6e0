"""Take a bundle's best portable variant out, as files that need no onnxsmith."""
