"""`batches/<size>/`: that many whole samples in one safetensors file."""
