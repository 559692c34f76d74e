"""Running or copying a model without some units: ablation, repair and pruning."""
