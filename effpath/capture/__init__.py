"""From a running model to a trace: module hooks for names, and an op trace for what lies between them."""
