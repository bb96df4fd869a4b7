"""Running an ONNX file like a torch model."""
