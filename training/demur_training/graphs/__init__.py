"""Reading and building ONNX graphs, without torch."""
