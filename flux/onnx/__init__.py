"""Writing a model as an ONNX file: record it at many sizes, generalise, and translate."""
