"""The command line. Nothing here imports numpy, onnx or scipy until a command runs."""
