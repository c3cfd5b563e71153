"""What each primitive becomes in ONNX. Importing a file here enters its rules."""
