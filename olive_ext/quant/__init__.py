"""The array maths of quantization."""
