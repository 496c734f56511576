"""ONNX in, tensors out."""
