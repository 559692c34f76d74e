"""What class paths are good for: detecting unusual inputs, and ablation."""
