"""ONNX graphs: derived from JAX functions, quantised to int8, and run by ONNX Runtime."""
